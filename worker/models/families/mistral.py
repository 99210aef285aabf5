"""Mistral 7B and Nemo: Llama with a sliding window in every layer."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm, window

DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)

    def layer(index: int) -> list[Residual]:
        attend = attention(config, "self_attn", window=window(config, index, slides=True))
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)
