"""What the families with recurrent state share in reading their settings."""

import math

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models.blocks import LinearAttention, fused

MAX_TAPS = 16


def convolution_taps(config: Fields, key: str, default: int) -> int:
    if (taps := config.integer(key, default, least=2)) > MAX_TAPS:
        raise config.invalid(key, f"at most {MAX_TAPS}")
    return taps


def mamba2(
    config: Fields, name: str, heads: int, head_dim: int, groups: int, state_size: int, taps: int
) -> LinearAttention:
    if heads % groups:
        raise ModelError(f"{config.source} has {heads} Mamba heads, in {groups} unequal groups.")
    key = config.first_of("mamba_dt_limit", "time_step_limit")
    limits = config.numbers(key) or [0, math.inf]
    if len(limits) != 2 or limits[0] > limits[1]:
        raise config.invalid(key, "a least and a largest step")
    inner, keys = heads * head_dim, groups * state_size
    gate, x, b, c, step = fused("in_proj", inner, inner, keys, keys, heads)
    return LinearAttention(
        name,
        config.integer("hidden_size"),
        *(groups, heads, state_size, head_dim),
        taps,
        config.number("rms_norm_eps", 1e-6),
        projections=(c, b, x),
        gate=gate,
        step=step,
        beta=None,
        step_limits=(limits[0], limits[1]),
    )
