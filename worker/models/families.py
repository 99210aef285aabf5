"""How each supported `model_type` differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchmill.worker.fields import Fields


def _never(config: Fields, layer: int) -> bool:
    return False


def _always(config: Fields, layer: int) -> bool:
    return True


def _if_enabled(config: Fields, layer: int) -> bool:
    return config.flag("use_sliding_window")


def _upper_layers(config: Fields, layer: int) -> bool:
    return _if_enabled(config, layer) and layer >= config.integer("max_window_layers", 28, least=0)


def _even_lower_layers(config: Fields, layer: int) -> bool:
    return _if_enabled(config, layer) and not _upper_layers(config, layer) and layer % 2 == 0


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what config.json leaves out
    slides: Callable[[Fields, int], bool] = _never  # whether a layer uses `sliding_window`
    head_norms: bool = False  # RMSNorm on each query and key head
    experts: bool = False
    shared_expert: bool = False
    multipliers: bool = False  # on the embeddings, scores, branches and logits


_MISTRAL = {"max_position_embeddings": 131072}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_TOP_TWO = {"num_experts_per_tok": 2, "norm_topk_prob": True}

FAMILIES = {
    "llama": Family(),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096}, _always),
    "qwen2": Family(_QWEN | {"qkv_bias": True}, _upper_layers),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _upper_layers, head_norms=True),
    "mixtral": Family(
        _MISTRAL | _TOP_TWO | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, _always, experts=True
    ),
    "qwen2_moe": Family(
        _QWEN | {"qkv_bias": True}, _even_lower_layers, experts=True, shared_expert=True
    ),
    "qwen3_moe": Family(_QWEN, _if_enabled, head_norms=True, experts=True),
    "granitemoe": Family(_TOP_TWO, experts=True, multipliers=True),
}
