"""The table of cosines and sines for RoPE."""

import math

import numpy as np
import torch
from torch import Tensor

from batchmill.worker.models.rope import Rope


def rotary_table(rope: Rope, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """float32 [positions, 2 * pairs], as `AttentionSpec.rotary` describes it."""
    # Angles are rounded to float32, as they were in training. NumPy works on one thread, so the
    # bits do not depend on the thread count.
    pairs = rope.pairs(head_dim)
    table = np.empty((positions, 2 * pairs), np.float32)
    cosines, angles = np.split(table, 2, axis=1)
    frequencies = _frequencies(rope, rope.rotary_dim(head_dim))[:pairs].numpy()
    np.multiply(np.arange(positions, dtype=np.float32)[:, None], frequencies, out=angles)
    np.cos(angles, out=cosines)
    np.sin(angles, out=angles)
    if rope.kind == "yarn":
        table *= _yarn_magnitude(rope)
    elif rope.kind == "longrope":
        growth = math.log(max(rope.factor, 1), rope.trained_length)
        table *= rope.details.number("attention_factor", math.sqrt(1 + growth))
    return torch.from_numpy(table).to(device)


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    powers: Tensor = rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    plain = powers.reciprocal()
    match rope.kind:
        case "linear" | "proportional":
            return plain / rope.factor
        case "longrope":
            return (torch.tensor(rope.divisors) * powers).reciprocal()
        case "llama3":
            low, high = (rope.details.number(f"{end}_freq_factor") for end in ("low", "high"))
            turns = plain * rope.trained_length / (2 * math.pi)
            kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        case "yarn":
            kept = 1 - _yarn_ramp(rope, head_dim)
        case _:
            return plain
    return plain * kept + plain / rope.factor * (1 - kept)


def _yarn_ramp(rope: Rope, head_dim: int) -> Tensor:
    """0 for the pairs that turn often within the trained length, 1 for those that hardly do."""

    def pair_that_turns(times: float) -> float:
        wavelength = rope.trained_length / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope.theta)

    first = pair_that_turns(rope.details.number("beta_fast", 32))
    last = pair_that_turns(rope.details.number("beta_slow", 1))
    if rope.details.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / ((last - first) or 1e-3)).clamp(0, 1)


def _yarn_magnitude(rope: Rope) -> float:
    def growth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope.factor, 1))

    details = rope.details
    usual = growth(1)
    if details.values.get("mscale") and details.values.get("mscale_all_dim"):
        usual = growth(details.number("mscale")) / growth(details.number("mscale_all_dim"))
    return details.number("attention_factor", usual)
