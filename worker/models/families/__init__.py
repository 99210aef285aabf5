"""A module for each `model_type`, named after it, with `describe(config) -> Decoder`."""
