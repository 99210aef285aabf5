"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import GATE_UP_DOWN, Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, experts, mlp, pre_norm, window

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    expert = mlp(config, "experts", projections=(GATE_UP_DOWN, ("w1", "w3", "w2")))
    mixture = experts(config, ("mlp", "block_sparse_moe"), expert)

    def layer(index: int) -> list[Residual]:
        attend = attention(config, "self_attn", window=window(config, index, slides=True))
        return pre_norm(config, attend, mixture)

    return decoder(config, layer)
