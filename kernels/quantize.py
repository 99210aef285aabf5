"""Quantizing a float matrix at load. It needs no data, and gives the same codes every time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels.weights import Encoding, Weight, pack_bits

SCHEMES = ("int8", "int4")

# Each run of 16 int8 codes stays within this Euclidean length, which lets AVX2 add a whole run's
# products in 16 bits (see cpu/native/activations.c). Most rows meet it without a coarser scale.
_INT8_RUN = 16
_INT8_RUN_LENGTH = 200.0

_INT4_GROUP = 32
_INT4_CLIPPINGS = (1.03, 0.98, 0.93, 0.88)  # shares of a group's range that the codes may cover

# Weights worked on at once: on a CPU they stay in the cache, and a GPU needs few launches.
_SLAB_WEIGHTS = {"cpu": 1 << 17, "cuda": 1 << 25}
_TINY = 1e-30


def quantize(matrix: Tensor, scheme: str) -> Weight:
    """int8: a scale for each output. int4: a searched scale and a zero for each 32 inputs."""
    if scheme not in SCHEMES:
        raise ValueError(f"unknown quantization {scheme!r}; choose {' or '.join(SCHEMES)}")
    inputs = matrix.shape[1]
    if scheme == "int8":
        codes, scales = _by_slabs(_to_int8, matrix)
        return Weight(Encoding.INT, 8, inputs, codes, scales, zeros=128)
    codes, scales, zeros = _by_slabs(_to_int4, matrix)
    return Weight(Encoding.INT, 4, inputs, codes, scales, zeros, _INT4_GROUP)


def _by_slabs(convert: Callable[[Tensor], tuple[Tensor, ...]], matrix: Tensor) -> list[Tensor]:
    results = [row.new_empty(len(matrix), row.shape[1]) for row in convert(matrix[:1].float())]
    slab_rows = max(1, _SLAB_WEIGHTS[matrix.device.type] // matrix.shape[1])
    for first in range(0, len(matrix), slab_rows):
        rows = slice(first, first + slab_rows)
        for result, part in zip(results, convert(matrix[rows].float()), strict=True):
            result[rows] = part
    return results


def _in_groups(rows: Tensor, size: int) -> Tensor:
    missing = -rows.shape[1] % size
    return (pad(rows, (0, missing)) if missing else rows).reshape(len(rows), -1, size)


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    longest_run = torch.linalg.vector_norm(_in_groups(rows, _INT8_RUN), dim=2).amax(1, True)
    scales = torch.maximum(rows.abs().amax(1, True) / 127, longest_run / _INT8_RUN_LENGTH)
    scales.clamp_(min=_TINY)
    return (rows / scales).add_(128.5).to(torch.int32).to(torch.uint8), scales


def _to_int4(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups = _in_groups(rows, _INT4_GROUP)
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    step = ((high - low) / 15).clamp(min=_TINY)
    zeros = (-low / step).round()

    def levels(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(min=-zeros).clamp_(max=15 - zeros)

    # For given levels the best scale is a least-squares fit, and its gain is the error removed.
    best_scales, best_gains = step, torch.zeros_like(step)
    for clipping in _INT4_CLIPPINGS:
        trial = levels(step * clipping)
        overlap = (trial * groups).sum(2, True)
        fitted = overlap / trial.square_().sum(2, True).clamp(min=1)
        gains = fitted * overlap
        best_scales = fitted.where(gains > best_gains, best_scales)
        best_gains = torch.maximum(gains, best_gains)

    codes = levels(best_scales).add_(zeros).flatten(1)[:, : rows.shape[1]].to(torch.int32)
    return pack_bits(codes, 4), best_scales[..., 0], zeros[..., 0].to(torch.uint8)
