"""Quantizing a float matrix at load. It needs no data, and gives the same codes every time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels.reference.quantizer import ReferenceQuantizer
from batchmill.kernels.weights import Encoding, Weight

SCHEMES = ("int8", "int4")

# Each run of 16 int8 codes stays within this Euclidean length, which lets AVX2 add a whole run's
# products in 16 bits (see cpu/native/bytes_avx2.c). Most rows meet it without a coarser scale.
_INT8_RUN = 16
_INT8_RUN_LENGTH = 200.0

_INT4_GROUP = 32
# Steps to try, over that of plain rounding. Finer ones would clip the weights that matter most.
_INT4_TRIALS = (1.06, 1.03, 1.0, 0.97, 0.94)
_LEAST_IMPORTANCE = 0.01  # of the mean: no input is taken to be always 0

# Weights worked on at once: on a CPU they stay in the cache, and a GPU needs few launches.
_SLAB_WEIGHTS = {"cpu": 1 << 18, "cuda": 1 << 25}


class Quantizer(Protocol):
    def to_int8(self, runs: Tensor, run_length: float) -> tuple[Tensor, ...]:
        """float32 [N, runs, 16] -> codes around 128, and a scale for each row."""

    def to_int4(
        self, groups: Tensor, importance: Tensor, trials: Sequence[float]
    ) -> tuple[Tensor, ...]:
        """float32 [N, groups, 32] -> packed codes, scales and zero points. The search weighs
        each input's squared error by its `importance`, [groups, 32]."""


def quantize(
    matrix: Tensor,
    scheme: str,
    input_sizes: Tensor | None = None,
    quantizer: Quantizer | None = None,
) -> Weight:
    """int8: a scale for each output. int4: a searched scale and a zero for each 32 inputs.

    `input_sizes` says how large each input tends to be, such as the weight of a norm before it.
    """
    if scheme not in SCHEMES:
        raise ValueError(f"unknown quantization {scheme!r}; choose {' or '.join(SCHEMES)}")
    inputs, convert = matrix.shape[1], quantizer or _fastest_quantizer(matrix.device)
    if scheme == "int8":
        codes, scales = _by_slabs(
            lambda rows: convert.to_int8(_in_groups(rows, _INT8_RUN), _INT8_RUN_LENGTH), matrix
        )
        return Weight(Encoding.INT, 8, inputs, codes[:, :inputs].contiguous(), scales, zeros=128)

    squares = matrix.new_ones(inputs).float() if input_sizes is None else input_sizes.float() ** 2
    relative = (squares / squares.mean()).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE)
    importance = _in_groups(relative[None], _INT4_GROUP)[0]
    codes, scales, zeros = _by_slabs(
        lambda rows: convert.to_int4(_in_groups(rows, _INT4_GROUP), importance, _INT4_TRIALS),
        matrix,
    )
    codes = codes[:, : -(-inputs // 2)].contiguous()
    return Weight(Encoding.INT, 4, inputs, codes, scales, zeros, _INT4_GROUP)


def _fastest_quantizer(device: torch.device) -> Quantizer:
    if device.type == "cpu":
        with suppress(ImportError):  # the C kernels are optional
            from batchmill.kernels.cpu import cpu_quantizer

            return cpu_quantizer()
    return ReferenceQuantizer()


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
    return (pad(rows, (0, missing)) if missing else rows).contiguous().view(len(rows), -1, size)
