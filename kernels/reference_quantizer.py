"""Rounding float32 rows to integer codes. `kernels.quantize` says what the arguments are for."""

import torch
from torch import Tensor

from batchmill.kernels import hadamard
from batchmill.kernels.weights import pack_bits

_TINY = 1e-30
_TRIED_MULTIPLIERS = 3
_LARGEST_MULTIPLIER = 17
# Steps to try, over that of plain rounding. Finer ones would clip the weights that matter most.
_TRIED_STEPS = (1.06, 1.03, 1.0, 0.97, 0.94)


def to_fp8(groups: Tensor) -> tuple[Tensor, ...]:
    """float32 [N, …] -> e4m3 codes, and a scale for each row."""
    rows, fp8 = groups.flatten(1), torch.float8_e4m3fn
    scales = rows.abs().amax(1, True).clamp(min=_TINY) / torch.finfo(fp8).max
    return (rows / scales).to(fp8).view(torch.uint8), scales


class ReferenceQuantizer:
    bounds_norms = False

    def rotate(self, rows: Tensor, width: int) -> Tensor:
        return hadamard.rotate(rows, width)

    def to_int8(self, sub_blocks: Tensor, limits: tuple[float, float]) -> tuple[Tensor, ...]:
        row_scales = _row_scales(sub_blocks, *limits)
        return (sub_blocks.flatten(1) / row_scales + 128.5).to(torch.uint8), row_scales

    def to_int4(
        self, sub_blocks: Tensor, importance: Tensor, limits: tuple[float, float]
    ) -> tuple[Tensor, ...]:
        row_scales = _row_scales(sub_blocks, *limits)
        x = sub_blocks / row_scales[..., None]
        low, high = x.amin(2, True).clamp(max=0), x.amax(2, True).clamp(min=0)

        # Try the multipliers from the one that just clips the sub-block, each centred on its range.
        trials = torch.arange(_TRIED_MULTIPLIERS, device=x.device).view(-1, 1, 1, 1)
        multipliers = (((high - low) / 15).floor() + trials).clamp(1, _LARGEST_MULTIPLIER)
        zeros = (7.5 - (high + low) / (2 * multipliers)).round().clamp(0, 15)
        reach = (127 / multipliers).floor()
        levels = (x / multipliers).clamp(-zeros.minimum(reach), (15 - zeros).minimum(reach)).round()
        errors = ((levels * multipliers - x).square() * importance).sum(3, True)
        best = errors.argmin(0, True)
        multipliers, zeros, levels = (
            tried.take_along_dim(best, 0)[0] for tried in (multipliers, zeros, levels)
        )

        row_scales = row_scales * _unshrinking(
            x.flatten(1), (levels * multipliers).flatten(1), importance.flatten()
        )
        codes = pack_bits((levels + zeros).flatten(1), 4)
        return codes, multipliers[..., 0] * row_scales, zeros[..., 0].to(torch.uint8), row_scales


def _row_scales(sub_blocks: Tensor, peak: float, max_norm: float) -> Tensor:
    """For each row, the least scale that keeps its largest value and sub-block norm in limits."""
    peaks = sub_blocks.flatten(1).abs().amax(1, True).clamp(min=_TINY)
    largest_norm = torch.linalg.vector_norm(sub_blocks, dim=2).amax(1, True)
    return torch.maximum(peaks / peak, largest_norm / max_norm)


def _unshrinking(weights: Tensor, levels: Tensor, importance: Tensor) -> Tensor:
    """The scale of `levels` that leaves an error at right angles to the weights. Least squares
    would shrink them a little in every layer, and that adds up."""
    weighted = weights * importance
    squares, overlap = (weighted * weights).sum(-1, True), (weighted * levels).sum(-1, True)
    return (squares + _TINY) / (overlap + _TINY)


def to_scaled_int4(groups: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
    """float32 [N, groups, size] -> packed codes, and a searched scale and a zero for each group."""
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    step = ((high - low) / 15).clamp(min=_TINY)
    zeros = (-low / step + 0.5).floor()

    def levels(steps: Tensor) -> Tensor:
        return (groups / steps).clamp_(-zeros, 15 - zeros).round_()

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * importance * second).sum(2, True)

    # The best levels are those that point most nearly along the weights.
    best_steps, best_fits = step, torch.zeros_like(step)
    for factor in _TRIED_STEPS:
        trial = levels(step * factor)
        fits = dot(trial, groups) / (dot(trial, trial) + _TINY).sqrt()
        best_steps = (step * factor).where(fits > best_fits, best_steps)
        best_fits = torch.maximum(fits, best_fits)

    best = levels(best_steps)
    scales = _unshrinking(groups, best, importance)
    codes = pack_bits((best + zeros).flatten(1), 4)
    return codes, scales[..., 0], zeros[..., 0].to(torch.uint8)
