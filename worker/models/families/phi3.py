"""Phi-3 and Phi-4: Llama with fused matrices, and often partial RoPE and longrope."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Residual, fused
from batchmill.worker.models.rope import Rope, read_rope
from batchmill.worker.models.standard import attention, decoder, head_sizes, mlp, pre_norm, window

DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    heads, kv_heads, head_dim = head_sizes(config)
    qkv = fused("qkv_proj", heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
    gate_up = fused("gate_up_proj", *[config.integer("intermediate_size")] * 2)
    feed_forward, rope = mlp(config, "mlp", projections=((*gate_up, "down_proj"),)), _rope(config)

    def layer(index: int) -> list[Residual]:
        size = window(config, index, slides=True)
        attend = attention(config, "self_attn", rope=rope, window=size, projections=qkv)
        return pre_norm(config, attend, feed_forward)

    return decoder(config, layer)


def _rope(config: Fields) -> Rope:
    key = config.first_of("rope_scaling", "rope_parameters")
    rope = config.section(key)
    kind = rope.text(rope.first_of("rope_type", "type"), "default")
    own = {
        "rope_type": "longrope" if kind in ("su", "yarn") else kind,  # its earlier names
        "original_max_position_embeddings": config.integer(
            "original_max_position_embeddings", 4096
        ),
    }
    return read_rope(config.with_values({key: {**rope.values, **own}}), may_be_partial=True)
