"""Keeps an engine process alive, and finds the request that kills it."""
