"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.rope import read_rope
from batchmill.worker.models.standard import attention, decoder, mlp, pre_norm, window

DEFAULTS = {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    if "rope_parameters" not in config and "rope_scaling" not in config:
        config = config.with_values({"rope_parameters": YARN})
    rope, growth = read_rope(config), None
    if rope.details.values.get("llama_4_scaling_beta"):
        growth = rope.details.number("llama_4_scaling_beta"), rope.trained_length

    def layer(index: int) -> list[Residual]:
        size = window(config, index, slides=True)
        attend = attention(config, "self_attn", window=size, query_growth=growth)
        return pre_norm(config, attend, mlp(config, "mlp"))

    return decoder(config, layer)
