"""Gemma 4 12B: Gemma 4 with no experts, and no embeddings by layer."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder
from batchmill.worker.models.families import gemma4

DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}
ABSENT = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


def describe(config: Fields) -> Decoder:
    return gemma4.describe(config.with_defaults(DEFAULTS).with_values(ABSENT))
