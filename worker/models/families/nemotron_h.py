"""Nemotron-H and Nemotron 3: one block a layer, of Mamba2, attention, an MLP or experts."""

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import (
    Decoder,
    LinearAttention,
    Mlp,
    Parallel,
    Residual,
    RmsNorm,
)
from batchmill.worker.models.recurrent import convolution_taps, mamba2
from batchmill.worker.models.rope import FULL
from batchmill.worker.models.standard import (
    LINEAR,
    attention,
    decoder,
    experts,
    layer_type,
    rms_norm,
)

DEFAULTS = {"max_position_embeddings": 4096, "head_dim": 128, "norm_topk_prob": True}
PATTERN = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def describe(config: Fields) -> Decoder:
    kinds = config.items(config.first_of("layers_block_type", "layer_types"), str)
    kinds = kinds or [PATTERN.get(mark, mark) for mark in config.text("hybrid_override_pattern")]
    eps = config.number("layer_norm_epsilon", 1e-5)
    config = config.with_defaults(DEFAULTS).with_values(
        {"layer_types": kinds, "num_hidden_layers": len(kinds), "rms_norm_eps": eps}
    )
    norm = rms_norm(config, "norm")

    def layer(index: int) -> list[Residual]:
        kind = layer_type(config, index, LINEAR, tuple(PATTERN.values()))
        if kind == "moe":
            return [Residual(None, _mixture(config, norm))]
        if kind == "mlp":
            return [Residual(norm, _mlp(config, "mixer", "intermediate_size"))]
        mixer = attention(config, "mixer", rope=None) if kind == FULL else _mamba(config)
        return [Residual(norm, mixer)]

    final_norm = rms_norm(config, "model.norm_f")
    return decoder(config, layer, final_norm=final_norm, embeddings="model.embeddings")


def _mamba(config: Fields) -> LinearAttention:
    config.choice("mamba_hidden_act", "silu", ("silu", "swish"))
    heads, head_dim = config.integer("mamba_num_heads", 128), config.integer("mamba_head_dim", 64)
    groups = config.integer(config.first_of("mamba_n_groups", "n_groups"), 8)
    taps = convolution_taps(config, config.first_of("mamba_d_conv", "conv_kernel"), 4)
    state_size = config.integer("ssm_state_size", 128)
    return mamba2(config, "mixer", heads, head_dim, groups, state_size, taps)


def _mlp(config: Fields, name: str, size_key: str, width_key: str = "hidden_size") -> Mlp:
    config.choice("mlp_hidden_act", "relu2", ("relu2",))
    sizes = config.integer(width_key), config.integer(size_key)
    return Mlp(name, *sizes, activation=None, projections=(("up_proj", "down_proj"),))


def _mixture(config: Fields, norm: RmsNorm) -> Parallel:
    if config.integer("topk_group", 1) < config.integer("n_group", 1):
        raise config.invalid("n_group", "1, as routing by groups of experts is not supported")
    is_latent = "moe_latent_size" in config
    width_key = "moe_latent_size" if is_latent else "hidden_size"
    routed = experts(
        config,
        ("mixer",),
        _mlp(config, "experts", "moe_intermediate_size", width_key),
        sigmoid_bias="gate.e_score_correction_bias",
        routing_scale=config.number("routed_scaling_factor", 1.0),
        stacked=(("experts.up_proj", "experts.down_proj"),),
        latent=("fc1_latent_proj", "fc2_latent_proj") if is_latent else None,
    )
    shared = _mlp(config, "mixer.shared_experts", "moe_shared_expert_intermediate_size")
    return Parallel((Residual(norm, routed), Residual(norm, shared)))
