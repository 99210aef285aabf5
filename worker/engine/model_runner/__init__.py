"""Runs the model's forward pass on one device."""
