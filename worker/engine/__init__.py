"""Continuous batching over token ids: scheduler, block pool, sampler and stops."""
