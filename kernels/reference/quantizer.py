"""Rounding float32 rows to integer codes. `kernels.quantize` says what the arguments are for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchmill.kernels.weights import pack_bits

_TINY = 1e-30


class ReferenceQuantizer:
    def to_int8(self, runs: Tensor, run_length: float) -> tuple[Tensor, ...]:
        rows = runs.flatten(1)
        longest_run = torch.linalg.vector_norm(runs, dim=2).amax(1, True)
        scales = torch.maximum(rows.abs().amax(1, True) / 127, longest_run / run_length)
        scales.clamp_(min=_TINY)
        return (rows / scales + 128.5).to(torch.uint8), scales

    def to_int4(
        self, groups: Tensor, importance: Tensor, trials: Sequence[float]
    ) -> tuple[Tensor, ...]:
        low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
        step = ((high - low) / 15).clamp(min=_TINY)
        zeros = (-low / step + 0.5).floor()

        def levels(steps: Tensor) -> Tensor:
            return (groups / steps).clamp_(-zeros, 15 - zeros).round_()

        def dot(first: Tensor, second: Tensor) -> Tensor:
            return (first * importance * second).sum(2, True)

        # The best levels are those that point most nearly along the weights.
        best_steps, best_fits = step, torch.zeros_like(step)
        for factor in trials:
            trial = levels(step * factor)
            fits = dot(trial, groups) / (dot(trial, trial) + _TINY).sqrt()
            best_steps = (step * factor).where(fits > best_fits, best_steps)
            best_fits = torch.maximum(fits, best_fits)

        # This scale leaves an error at right angles to the weights. Least squares would shrink
        # them a little in every layer, and that adds up.
        best = levels(best_steps)
        scales = dot(groups, groups) / (dot(best, groups) + _TINY)
        codes = pack_bits((best + zeros).flatten(1), 4)
        return codes, scales[..., 0], zeros[..., 0].to(torch.uint8)
