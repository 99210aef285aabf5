"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from batchmill.kernels.activations import Activation
from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual
from batchmill.worker.models.standard import attention, decoder, experts, mlp, pre_norm, window

DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    if "rope_parameters" not in config:
        config = config.with_values({"rope_parameters": YARN})
    slope, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    mixture = experts(
        config,
        ("mlp",),
        mlp(config, "experts", activation=Activation(slope, limit=limit, offset=1.0)),
        renormalize=True,
        routers=("router",),
        interleaved=True,
        transposed=True,
    )

    def layer(index: int) -> list[Residual]:
        size = window(config, index, slides=index % 2 == 0)
        return pre_norm(config, attention(config, "self_attn", window=size, sinks="sinks"), mixture)

    return decoder(config, layer)
