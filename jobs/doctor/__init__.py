"""For `doctor`: tries every operation that Batchmill needs of the store and of Redis."""
