"""Qwen1.5, 2 and 2.5: biases on queries, keys and values, and a window on the upper layers."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm, window

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS | {"qkv_bias": True})

    def layer(index: int) -> list[Residual]:
        slides = config.flag("use_sliding_window") and is_upper(config, index)
        attend = attention(config, "self_attn", window=window(config, index, slides))
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)


def is_upper(config: Fields, layer: int) -> bool:
    return layer >= config.integer("max_window_layers", 28, least=0)
