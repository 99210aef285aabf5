"""Tensors in, tensors out: one interface, with reference, Triton and C back ends."""
