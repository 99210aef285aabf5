"""Measures the engine's speed beside the device's roofline. It runs on a bare GPU host."""
