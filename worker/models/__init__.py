"""What a model is, read from its config alone. Nothing here imports torch."""
