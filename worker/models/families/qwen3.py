"""Qwen3: Qwen2 with a norm on each query head and key head, and no biases."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.families.qwen2 import DEFAULTS, is_upper
from batchmill.worker.models.standard import attention, decoder, head_norms, mlp, pre_norm, window


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS | {"head_dim": 128})

    def layer(index: int) -> list[Residual]:
        slides = config.flag("use_sliding_window") and is_upper(config, index)
        size = window(config, index, slides)
        attend = attention(config, "self_attn", qk_norms=head_norms(config), window=size)
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)
