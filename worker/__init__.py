"""The shard runner, the engine and the models. Nothing here is public."""
