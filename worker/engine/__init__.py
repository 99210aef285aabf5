"""Continuous batching over token ids: scheduler, cache manager, model runner and sampler."""
