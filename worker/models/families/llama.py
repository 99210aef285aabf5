"""Llama 2 and 3, and the many models that share their architecture."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm, window


def describe(config: Fields) -> Decoder:
    def layer(index: int) -> list[Residual]:
        attend = attention(config, "self_attn", window=window(config, index, slides=False))
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)
