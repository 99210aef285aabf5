"""Qwen3.5 to 3.8: the gated delta rule in three layers of four, and gated attention in the rest."""

from collections.abc import Callable

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import (
    Attention,
    Decoder,
    Experts,
    LinearAttention,
    Mlp,
    Residual,
    fused,
)
from batchmill.worker.models.recurrent import convolution_taps
from batchmill.worker.models.rope import FULL, read_rope
from batchmill.worker.models.standard import (
    LINEAR,
    attention,
    decoder,
    head_norms,
    layer_type,
    mlp,
    pre_norm,
    rms_norm,
)

DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}


def describe(config: Fields) -> Decoder:
    return hybrid(config, delta_rule(config), lambda index: mlp(config, "mlp"))


def hybrid(
    config: Fields, linear: LinearAttention, feed_forward: Callable[[int], Mlp | Experts]
) -> Decoder:
    config = config.with_defaults(DEFAULTS)

    def layer(index: int) -> list[Residual]:
        usual = LINEAR if (index + 1) % config.integer("full_attention_interval", 4) else FULL
        is_linear = layer_type(config, index, usual, (LINEAR, FULL)) == LINEAR
        mixer = linear if is_linear else _gated_attention(config)
        return pre_norm(config, mixer, feed_forward(index), offset=1.0)

    return decoder(config, layer, final_norm=rms_norm(config, "model.norm", offset=1.0))


def delta_rule(config: Fields) -> LinearAttention:
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, "silu", ("silu", "swish"))
    key_heads = config.integer("linear_num_key_heads", 16)
    value_heads = config.integer("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    key_dim, value_dim = (config.integer(f"linear_{x}_head_dim", 128) for x in ("key", "value"))
    q, k, v = fused("in_proj_qkv", *[key_heads * key_dim] * 2, value_heads * value_dim)
    return LinearAttention(
        "linear_attn",
        config.integer("hidden_size"),
        *(key_heads, value_heads, key_dim, value_dim),
        convolution_taps(config, "linear_conv_kernel_dim", 4),
        config.number("rms_norm_eps", 1e-6),
        projections=(q, k, v),
        gate="in_proj_z",
        step="in_proj_a",
        beta="in_proj_b",
    )


def _gated_attention(config: Fields) -> Attention:
    if not config.flag("attn_output_gate", True):
        raise config.invalid("attn_output_gate", "true")
    query, gate = fused("q_proj", *[config.integer("head_dim")] * 2)
    return attention(
        config,
        "self_attn",
        rope=read_rope(config, may_be_partial=True),  # for text, the three position axes are one
        qk_norms=head_norms(config, offset=1.0),
        projections=(query, "k_proj", "v_proj"),
        gate=gate,
    )
