"""Granite 4: Mamba2 or attention in each layer, and a shared MLP beside the experts, if any."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Decoder, Mixer, Parallel, Residual, fused
from batchmill.worker.models.families.granitemoe import mixture, with_multipliers
from batchmill.worker.models.recurrent import convolution_taps, mamba2
from batchmill.worker.models.rope import FULL, read_rope
from batchmill.worker.models.standard import LINEAR, attention, layer_type, mlp, rms_norm

DEFAULTS = {"num_local_experts": 8, "shared_intermediate_size": 1024}


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    scale, width = (
        config.number("residual_multiplier", 1.0),
        config.integer("shared_intermediate_size"),
    )
    names = (*fused("input_linear", width, width), "output_linear")
    shared = mlp(config, "shared_mlp", "shared_intermediate_size", projections=(names,))
    norm = rms_norm(config, "post_attention_layernorm")
    feed_forward = Residual(norm, shared, scale)
    if config.integer("num_local_experts", 0, least=0):
        parts = Residual(norm, mixture(config)), Residual(norm, shared)
        feed_forward = Residual(None, Parallel(parts), scale)

    def layer(index: int) -> list[Residual]:
        norm = rms_norm(config, "input_layernorm")
        return [Residual(norm, _mixer(config, index), scale), feed_forward]

    return with_multipliers(config, layer)


def _mixer(config: Fields, layer: int) -> Mixer:
    if layer_type(config, layer, LINEAR, (LINEAR, FULL)) == FULL:
        has_rope = config.text("position_embedding_type", "nope") == "rope"
        rope, scale = read_rope(config), config.number("attention_multiplier", 1.0)
        return attention(config, "self_attn", rope=rope if has_rope else None, scale=scale)
    config.choice("hidden_act", "silu", ("silu", "swish"))
    heads = config.integer("mamba_n_heads", 128)
    inner = config.integer("mamba_expand", 2) * config.integer("hidden_size")
    if inner % heads:
        raise config.invalid("mamba_n_heads", f"a divisor of {inner}")
    groups, state_size = config.integer("mamba_n_groups", 1), config.integer("mamba_d_state", 256)
    taps = convolution_taps(config, "mamba_d_conv", 4)
    return mamba2(config, "mamba", heads, inner // heads, groups, state_size, taps)
