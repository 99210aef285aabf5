"""Loads a model: builds the layers that its config describes from its checkpoint."""
