"""Keeps track of the KV cache's blocks, and of the prefixes that they hold."""
