"""Quantizing a float matrix at load. It needs no data, and gives the same codes every time."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels import hadamard
from batchmill.kernels.reference_quantizer import ReferenceQuantizer, to_fp8, to_scaled_int4
from batchmill.kernels.weights import SUB_BLOCK, Encoding, Weight

SCHEMES = ("int8", "int4", "fp8")

# Bounds on a quantized row: its largest value, and the L2 norm of any sub-block. The second lets
# AVX2 add a sub-block's products in 16 bits (see cpu/native/bytes_avx2.c). It can force a coarser
# scale, so int8 keeps it only there. int4's bounds leave room for its rounding.
_INT8_LIMITS = 127.0, 200.0
_INT4_LIMITS = 116.0, 190.0

_GPU_GROUP = 32
_LEAST_IMPORTANCE = 0.01  # relative to the mean, so that no input is ignored

# Weights worked on at once: on a CPU they stay in the cache, and a GPU needs few launches.
_CHUNK_WEIGHTS = {"cpu": 1 << 18, "cuda": 1 << 25}


class Quantizer(Protocol):
    bounds_norms: bool

    def rotate(self, rows: Tensor, width: int) -> Tensor:
        """As `hadamard.rotate`, but it may overwrite the rows."""

    def to_int8(self, sub_blocks: Tensor, limits: tuple[float, float]) -> tuple[Tensor, ...]:
        """float32 [N, sub-blocks, 16] -> codes around 128, and a scale for each row."""

    def to_int4(
        self, sub_blocks: Tensor, importance: Tensor, limits: tuple[float, float]
    ) -> tuple[Tensor, ...]:
        """The same input -> packed codes, scales, zero points and row scales. The search weighs
        each input's squared error by its `importance`, [sub-blocks, 16]."""


def quantize(
    matrix: Tensor,
    scheme: str,
    input_magnitudes: Tensor | None = None,
    quantizer: Quantizer | None = None,
) -> Weight:
    """int8: rotated, with a scale for each output. fp8: such scales, and no rotation. int4:
    searched scales for small groups, of the kind that suits the device.

    `input_magnitudes` says how large each input tends to be, such as the preceding norm's weight.
    int4 gains more from that than from a rotation, which would mix the inputs.
    """
    if scheme not in SCHEMES:
        raise ValueError(f"unknown quantization {scheme!r}; choose one of {', '.join(SCHEMES)}")
    inputs, convert = matrix.shape[1], quantizer or _fastest_quantizer(matrix.device)
    if scheme == "fp8":
        codes, scales = _in_chunks(matrix, 1, to_fp8)
        return Weight(Encoding.FP8, 8, inputs, codes, scales)
    if scheme == "int8":
        return _rotated_int8(matrix, convert)
    if matrix.is_cuda:
        return int4_for_gpu(matrix, input_magnitudes)
    importance = _importance(matrix, input_magnitudes, SUB_BLOCK)
    codes, scales, zeros, row_scales = _in_chunks(
        matrix, SUB_BLOCK, convert.to_int4, importance, _INT4_LIMITS
    )
    codes = codes[:, : -(-inputs // 2)].contiguous()
    return Weight(Encoding.INT, 4, inputs, codes, scales, zeros, SUB_BLOCK, row_scales=row_scales)


def _rotated_int8(matrix: Tensor, convert: Quantizer) -> Weight:
    inputs = matrix.shape[1]
    width = hadamard.widest(inputs)
    limits = _INT8_LIMITS if convert.bounds_norms else (_INT8_LIMITS[0], math.inf)

    def round_rotated(sub_blocks: Tensor) -> tuple[Tensor, ...]:
        rows = convert.rotate(sub_blocks.flatten(1), width)
        return convert.to_int8(rows.view_as(sub_blocks), limits)

    codes, scales = _in_chunks(matrix, SUB_BLOCK, round_rotated)
    codes = codes[:, :inputs].contiguous()
    return Weight(Encoding.INT, 8, inputs, codes, scales, zeros=128, rotation=width)


def int4_for_gpu(matrix: Tensor, input_magnitudes: Tensor | None = None) -> Weight:
    """A GPU multiplies floats, so it gets plain scales, for larger groups."""
    inputs, importance = matrix.shape[1], _importance(matrix, input_magnitudes, _GPU_GROUP)
    codes, scales, zeros = _in_chunks(matrix, _GPU_GROUP, to_scaled_int4, importance)
    codes = codes[:, : -(-inputs // 2)].contiguous()
    return Weight(Encoding.INT, 4, inputs, codes, scales, zeros, _GPU_GROUP)


def _importance(matrix: Tensor, input_magnitudes: Tensor | None, group_size: int) -> Tensor:
    given = matrix.new_ones(matrix.shape[1]) if input_magnitudes is None else input_magnitudes
    squares = given.float() ** 2
    relative = (squares / squares.mean()).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE)
    return _in_groups(relative[None], group_size)[0]


def _fastest_quantizer(device: torch.device) -> Quantizer:
    if device.type == "cpu":
        with suppress(ImportError):  # the C kernels are optional
            from batchmill.kernels.cpu import load_kernels
            from batchmill.kernels.cpu.quantizer import CpuQuantizer

            return CpuQuantizer(*load_kernels())
    return ReferenceQuantizer()


def _in_chunks(
    matrix: Tensor, group_size: int, convert: Callable[..., tuple[Tensor, ...]], *arguments: object
) -> list[Tensor]:
    def convert_rows(rows: slice) -> tuple[Tensor, ...]:
        return convert(
            _in_groups(matrix[rows].to(torch.float32, copy=True), group_size), *arguments
        )

    results = [row.new_empty(len(matrix), row.shape[1]) for row in convert_rows(slice(1))]
    chunk_rows = max(1, _CHUNK_WEIGHTS[matrix.device.type] // matrix.shape[1])
    for first in range(0, len(matrix), chunk_rows):
        rows = slice(first, first + chunk_rows)
        for result, part in zip(results, convert_rows(rows), strict=True):
            result[rows] = part
    return results


def _in_groups(rows: Tensor, size: int) -> Tensor:
    missing = -rows.shape[1] % size
    return (pad(rows, (0, missing)) if missing else rows).contiguous().view(len(rows), -1, size)
