"""Quantizing a float matrix at load. It needs no data, and gives the same codes every time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels import host
from batchmill.kernels.weights import Encoding, Weight, pack_bits

SCHEMES = ("int8", "int4")

# Each run of 16 int8 codes stays within this Euclidean length, which lets AVX2 add a whole run's
# products in 16 bits (see cpu/native/activations.c). Most rows meet it without a coarser scale.
_INT8_RUN = 16
_INT8_RUN_LENGTH = 200.0

_INT4_GROUP = 32
# Steps to try, over that of plain rounding. Finer ones would clip the weights that matter most.
_INT4_STEPS = (1.06, 1.03, 1.0, 0.97, 0.94)

# Weights worked on at once: on a CPU they stay in the cache, and a GPU needs few launches.
_SLAB_WEIGHTS = {"cpu": 1 << 17, "cuda": 1 << 25}
_MOST_THREADS = 8  # more would only wait for the interpreter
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

    @torch.inference_mode()
    def fill(first: int) -> None:
        rows = slice(first, first + slab_rows)
        for result, part in zip(results, convert(matrix[rows].float()), strict=True):
            result[rows] = part

    firsts = range(0, len(matrix), slab_rows)
    list(_threads().map(fill, firsts) if matrix.is_cpu else map(fill, firsts))
    return results


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(host.usable_cores(), _MOST_THREADS))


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

    def levels(steps: Tensor) -> Tensor:
        return (groups / steps).round_().clamp_(min=-zeros).clamp_(max=15 - zeros)

    # The best levels are those that point most nearly along the weights.
    best_steps, best_fits = step, torch.zeros_like(step)
    for factor in _INT4_STEPS:
        trial = levels(step * factor)
        fits = (trial * groups).sum(2, True) / trial.square_().sum(2, True).clamp(min=1).sqrt()
        best_steps = (step * factor).where(fits > best_fits, best_steps)
        best_fits = torch.maximum(fits, best_fits)

    # This scale leaves an error at right angles to the weights. Least squares would shrink them a
    # little in every layer, and that adds up.
    best = levels(best_steps)
    scales = groups.square().sum(2) / (best * groups).sum(2).clamp(min=_TINY)
    codes = best.add_(zeros).flatten(1)[:, : rows.shape[1]].to(torch.int32)
    return pack_bits(codes, 4), scales, zeros[..., 0].to(torch.uint8)
