"""Decides which sequences each step computes."""
