"""JSON schemas: what a grammar enforces of one, and the check of the finished answer."""
