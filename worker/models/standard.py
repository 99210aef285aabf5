"""Reads blocks from the keys that most configs share with Llama's.

Keyword arguments set or replace a block's fields, so a family states only how it differs.
"""

from collections.abc import Callable
from typing import Any

from batchmill.kernels.activations import Activation
from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import Attention, Decoder, Experts, Mlp, Residual, RmsNorm
from batchmill.worker.models.rope import context_length, read_rope

MAX_LAYERS = 1024
_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU}


def decoder(config: Fields, layer: Callable[[int], list[Residual]], **changes: Any) -> Decoder:
    count = config.integer("num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")
    return Decoder(
        {f"model.layers.{index}": layer(index) for index in range(count)},
        rms_norm(config, "model.norm"),
        config.integer("vocab_size"),
        context_length(config),
        config.flag("tie_word_embeddings"),
        **changes,
    )


def pre_norm(
    config: Fields, first: Attention, second: Mlp | Experts, scale: float = 1.0
) -> list[Residual]:
    """A layer of two blocks, each after its own norm."""
    return [
        Residual(rms_norm(config, "input_layernorm"), first, scale),
        Residual(rms_norm(config, "post_attention_layernorm"), second, scale),
    ]


def rms_norm(config: Fields, name: str, size: int | None = None) -> RmsNorm:
    return RmsNorm(name, size or config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6))


def attention(config: Fields, name: str, qk_norm: bool = False, **changes: Any) -> Attention:
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_dim = config.integer("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2 or not head_dim:
        raise config.invalid("head_dim", "even")
    norms = rms_norm(config, "q_norm", head_dim), rms_norm(config, "k_norm", head_dim)
    usual: dict[str, Any] = {
        "scale": head_dim**-0.5,
        "rope": read_rope(config),
        "qkv_bias": config.flag("qkv_bias") or config.flag("attention_bias"),
        "qk_norms": norms if qk_norm else None,
    }
    return Attention(name, hidden_size, heads, kv_heads, head_dim, **usual | changes)


def window(config: Fields, layer: int, slides: bool) -> int | None:
    """A layer's sliding window. `slides` is the family's rule, which `layer_types` overrules."""
    if kinds := config.items("layer_types", str):
        if len(kinds) <= layer or kinds[layer] not in ("full_attention", "sliding_attention"):
            raise config.invalid(
                "layer_types", "full_attention or sliding_attention for each layer"
            )
        slides = kinds[layer] == "sliding_attention"
    size = config.integer("sliding_window", 0, least=0)
    return size if size and slides else None


def mlp(config: Fields, name: str, size_key: str = "intermediate_size", **changes: Any) -> Mlp:
    activation = _ACTIVATIONS.get(config.text("hidden_act", "silu"))
    if activation is None:
        raise config.invalid("hidden_act", "silu")
    return Mlp(name, config.integer("hidden_size"), config.integer(size_key), activation, **changes)


def experts(config: Fields, names: tuple[str, ...], expert: Mlp, **changes: Any) -> Experts:
    count = config.integer(config.first_of("num_experts", "num_local_experts"))
    per_token = config.integer("num_experts_per_tok")
    if per_token > count:
        raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
    return Experts(names, expert, count, per_token, config.flag("norm_topk_prob"), **changes)
