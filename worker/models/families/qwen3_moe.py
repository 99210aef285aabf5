"""Qwen3-MoE: the attention of Qwen3, and the experts of Qwen2-MoE without the shared one."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.families.qwen2 import DEFAULTS
from batchmill.worker.models.families.qwen2_moe import feed_forward
from batchmill.worker.models.standard import attention, decoder, head_norms, pre_norm, window


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)

    def layer(index: int) -> list[Residual]:
        size = window(config, index, slides=config.flag("use_sliding_window"))
        attend = attention(config, "self_attn", qk_norms=head_norms(config), window=size)
        return pre_norm(config, attend, feed_forward(config, index, shared=None))

    return decoder(config, layer)
