"""Olmo 3: OLMo 2 with a sliding window in three layers of four."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.families.olmo2 import DEFAULTS, post_norm_layer
from batchmill.worker.models.rope import FULL, SLIDING, layer_rope
from batchmill.worker.models.standard import decoder, layer_type, window

THETA = 5e5


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS | {"sliding_window": 4096})

    def layer(index: int) -> list[Residual]:
        slides = (index + 1) % 4 != 0
        kind = layer_type(config, index, SLIDING if slides else FULL, (FULL, SLIDING))
        # transformers gives a plain rope_theta to the full layers alone.
        theta = config.number("rope_theta", THETA) if kind == FULL else THETA
        rope = layer_rope(config, kind, theta)
        return post_norm_layer(config, rope=rope, window=window(config, index, slides))

    return decoder(config, layer)
