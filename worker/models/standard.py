"""Reads blocks from the keys that most configs share with Llama's.

Keyword arguments set or replace a block's fields, so a family states only how it differs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchmill.kernels.activations import GELU_TANH, SILU
from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import (
    Attention,
    Decoder,
    Experts,
    Mixer,
    Mlp,
    Parallel,
    Residual,
    RmsNorm,
)
from batchmill.worker.models.rope import FULL, SLIDING, check_fits, context_length, read_rope

MAX_LAYERS = 1024
LINEAR = "linear_attention"
_OLD_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def decoder(config: Fields, layer: Callable[[int], list[Residual]], **changes: Any) -> Decoder:
    layers = {layer_name(index): layer(index) for index in range(layer_count(config))}
    blocks = (residual.block for residuals in layers.values() for residual in residuals)
    ropes = [block.rope for block in blocks if isinstance(block, Attention) and block.rope]
    usual = Decoder(
        layers,
        rms_norm(config, "model.norm"),
        config.integer("vocab_size"),
        context_length(config, ropes),
        config.flag("tie_word_embeddings"),
    )
    return replace(usual, **changes)


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


def layer_count(config: Fields) -> int:
    if (count := config.integer("num_hidden_layers")) > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")
    return count


def layer_type(config: Fields, layer: int, default: str, allowed: tuple[str, ...]) -> str:
    """`default` is the family's rule, which `layer_types` overrules."""
    key = config.first_of("layer_types", "layers_block_type")
    if not (kinds := config.items(key, str)):
        return default
    if len(kinds) <= layer or _OLD_LAYER_TYPES.get(kinds[layer], kinds[layer]) not in allowed:
        raise config.invalid(key, f"{' or '.join(allowed)} for each layer")
    return _OLD_LAYER_TYPES.get(kinds[layer], kinds[layer])


def pre_norm(
    config: Fields, first: Mixer, second: Mlp | Experts, scale: float = 1.0, **norm: Any
) -> list[Residual]:
    """A layer of two blocks, each after its own norm."""
    return [
        Residual(rms_norm(config, "input_layernorm", **norm), first, scale),
        Residual(rms_norm(config, "post_attention_layernorm", **norm), second, scale),
    ]


def sandwich(
    first: Attention, second: Mlp | Parallel, before: RmsNorm | None, after: RmsNorm
) -> list[Residual]:
    """A layer of two blocks, each followed by a norm like `after`, and led by one like `before`."""
    names = {
        "input_layernorm": "post_attention_layernorm",
        "pre_feedforward_layernorm": "post_feedforward_layernorm",
    }
    return [
        Residual(before and replace(before, name=pre), block, post_norm=replace(after, name=post))
        for (pre, post), block in zip(names.items(), (first, second), strict=True)
    ]


def rms_norm(config: Fields, name: str | None, size: int | None = None, **changes: Any) -> RmsNorm:
    usual = RmsNorm(
        name, size or config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6)
    )
    return replace(usual, **changes)


def head_sizes(config: Fields) -> tuple[int, int, int]:
    """The number of heads, the number of KV heads, and the size of each."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2 or not head_dim:
        raise config.invalid("head_dim", "even")
    return heads, kv_heads, head_dim


def head_norms(
    config: Fields, names: tuple[str, str] = ("q_norm", "k_norm"), **changes: Any
) -> tuple[RmsNorm, RmsNorm]:
    query, key = (rms_norm(config, name, head_sizes(config)[2], **changes) for name in names)
    return query, key


def attention(config: Fields, name: str, **changes: Any) -> Attention:
    heads, kv_heads, head_dim = head_sizes(config)
    usual: dict[str, Any] = {
        "scale": head_dim**-0.5,
        "rope": None if "rope" in changes else read_rope(config),
        "qkv_bias": config.flag("qkv_bias") or config.flag("attention_bias"),
    }
    block = Attention(
        name, config.integer("hidden_size"), heads, kv_heads, head_dim, **usual | changes
    )
    if block.rope:
        check_fits(block.rope, head_dim)
    return block


def window(config: Fields, layer: int, slides: bool) -> int | None:
    """A layer's sliding window. `slides` is the family's rule."""
    kind = layer_type(config, layer, SLIDING if slides else FULL, (FULL, SLIDING))
    size = config.integer("sliding_window", 0, least=0)
    return size if size and kind == SLIDING else None


def mlp(config: Fields, name: str, size_key: str = "intermediate_size", **changes: Any) -> Mlp:
    key = config.first_of("hidden_activation", "hidden_act")
    activation = _ACTIVATIONS[config.choice(key, "silu", _ACTIVATIONS)]
    usual = Mlp(name, config.integer("hidden_size"), config.integer(size_key), activation)
    return replace(usual, **changes)


def experts(config: Fields, names: tuple[str, ...], expert: Mlp, **changes: Any) -> Experts:
    count = config.integer(config.first_of("num_experts", "num_local_experts", "n_routed_experts"))
    key = config.first_of("num_experts_per_tok", "top_k_experts")
    if (per_token := config.integer(key)) > count:
        raise config.invalid(key, f"at most the {count} experts")
    hidden_size, renormalize = config.integer("hidden_size"), config.flag("norm_topk_prob")
    return replace(Experts(names, hidden_size, expert, count, per_token, renormalize), **changes)
