"""The shard runner: claims shards from the store, feeds a model, and checkpoints its answers."""
