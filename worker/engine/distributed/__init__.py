"""Tensor parallelism: the processes that each hold a part of the model."""
