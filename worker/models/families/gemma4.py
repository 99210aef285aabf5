"""Gemma 4: Gemma 3 with wider heads in its full layers, and a norm on values.

The E models share KV between layers and embed a token in each. The 26B has experts beside the MLP.
"""

from dataclasses import replace

from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import (
    Attention,
    Decoder,
    Parallel,
    PerLayerEmbedding,
    Residual,
)
from batchmill.worker.models.families import gemma3
from batchmill.worker.models.rope import FULL, SLIDING, layer_rope
from batchmill.worker.models.standard import (
    attention,
    decoder,
    experts,
    head_norms,
    layer_count,
    layer_name,
    layer_type,
    mlp,
    rms_norm,
    sandwich,
)

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
BY_LAYER = {"head_dim", "num_key_value_heads"}  # all that per_layer_config may set


def describe(config: Fields) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    if "rope_parameters" not in config:
        config = config.with_values({"rope_parameters": ROPE})
    norm, count = rms_norm(config, "model.norm"), layer_count(config)
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(count - 1)]
    kinds = [layer_type(config, i, kind, (FULL, SLIDING)) for i, kind in enumerate(usual)] + [FULL]
    unshared = count - config.integer("num_kv_shared_layers", 0, least=0)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[: max(unshared, 0)])}
    if set(last_of_kind) != set(kinds):
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")

    def layer(index: int) -> list[Residual]:
        kind, is_shared = kinds[index], index >= unshared
        source = last_of_kind[kind] if is_shared else index
        attend = _attention(config, source, kind)
        if is_shared:
            attend = replace(attend, kv_layer=layer_name(source))
        dense = mlp(config, "mlp")
        if is_shared and config.flag("use_double_wide_mlp"):
            dense = replace(dense, intermediate_size=2 * dense.intermediate_size)
        residuals = sandwich(attend, dense, norm, norm)
        if config.flag("enable_moe_block"):
            residuals[1] = _beside_experts(config, residuals[1])
        if width := config.integer("hidden_size_per_layer_input", 0, least=0):
            assert dense.activation is not None
            shape = _per_layer_vocab_size(config), width
            embed = PerLayerEmbedding(index, count, shape, norm.size, dense.activation, norm.eps)
            after = rms_norm(config, "post_per_layer_input_norm")
            residuals.append(Residual(None, embed, post_norm=after))
        return [*residuals[:-1], replace(residuals[-1], rescale="layer_scalar")]

    return decoder(
        config, layer, embedding_scale=norm.size**0.5, logit_cap=gemma3.logit_cap(config)
    )


def _attention(config: Fields, layer: int, kind: str) -> Attention:
    values_from_keys = kind == FULL and config.flag("attention_k_eq_v")
    if "per_layer_config" in config:
        listed = config.section("per_layer_config").sections()
        if not all(
            key.isdecimal() and own.values.keys() <= BY_LAYER for key, own in listed.items()
        ):
            raise config.invalid("per_layer_config", "head sizes by layer number")
        for key in listed:
            config = config.with_values(listed[key].values) if int(key) == layer else config
    elif kind == FULL:
        config = config.with_values({"head_dim": config.integer("global_head_dim", 512)})
        if values_from_keys and "num_global_key_value_heads" in config:
            kv_heads = config.integer("num_global_key_value_heads")
            config = config.with_values({"num_key_value_heads": kv_heads})
    return attention(
        config,
        "self_attn",
        scale=1.0,
        rope=layer_rope(config, kind, 1e6 if kind == FULL else 1e4),
        window=config.integer("sliding_window") if kind == SLIDING else None,
        qk_norms=head_norms(config),
        value_norm=rms_norm(config, None, config.integer("head_dim")),
        projections=("q_proj", "k_proj", "k_proj" if values_from_keys else "v_proj"),
    )


def _beside_experts(config: Fields, dense: Residual) -> Residual:
    factor = config.integer("hidden_size") ** -0.5
    mixture = experts(
        config,
        ("",),
        mlp(config, "experts", "moe_intermediate_size"),
        renormalize=True,
        routers=("router.proj",),
        router_norm=rms_norm(config, "router", tensor="scale", factor=factor),
        expert_scales="router.per_expert_scale",
    )
    first, second = (rms_norm(config, f"post_feedforward_layernorm_{n}") for n in (1, 2))
    routed = Residual(rms_norm(config, "pre_feedforward_layernorm_2"), mixture, post_norm=second)
    parts = replace(dense, post_norm=first), routed
    return Residual(None, Parallel(parts), post_norm=dense.post_norm)


def _per_layer_vocab_size(config: Fields) -> int:
    size = config.integer("vocab_size_per_layer_input", 262144)
    if size < config.integer("vocab_size"):
        raise config.invalid("vocab_size_per_layer_input", "at least vocab_size")
    return size
