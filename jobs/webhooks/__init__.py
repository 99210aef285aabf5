"""Signed notices to the operator, delivered at least once."""
