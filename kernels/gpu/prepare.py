"""The pass before a matmul: it norms its rows, reorders or rotates them, and rounds them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.gpu.launch import INFINITY, INTERPRETED, launch
from batchmill.kernels.gpu.packing import PackedWeights
from batchmill.kernels.gpu.rows import aligned, columns_for, inverse_rms, program_rows
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.ops.rows import Norm

ROTATED_BY_A_WARP = 512  # columns; each doubling of the warps adds a stage in shared memory
LEAST_RANGE = tl.constexpr(1e-30)  # the inverse of a smaller row's scale could overflow


class Rows(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # float32, one for each row of 8-bit values


def rms_norm(card: Card, norm: Norm, x: Tensor) -> Tensor:
    return _prepare(card, x, torch.float32, x.shape[1], norm).values


def prepare_rows(
    card: Card, x: Tensor, weights: PackedWeights, norm: Norm | None, experts: Tensor | None = None
) -> Rows:
    """The rows of x as `weights` multiply them.

    If experts have orders of their own, there is a row for each of `experts`, in its order.
    """
    dtype, orders, factors = weights.row_dtype, weights.orders, weights.factors
    if x.dtype == dtype and norm is None and orders is None and factors is None:
        return Rows(aligned(x))
    experts = None if orders is None else experts
    return _prepare(card, x, dtype, weights.inputs, norm, orders, experts, factors)


def _prepare(
    card: Card,
    x: Tensor,
    dtype: torch.dtype,
    y_width: int,
    norm: Norm | None,
    orders: Tensor | None = None,
    experts: Tensor | None = None,
    factors: Tensor | None = None,
) -> Rows:
    """Columns that x lacks, or where an order holds -1, are 0."""
    rows, width = len(x) if experts is None else experts.numel(), x.shape[1]
    y = x.new_empty(rows, y_width, dtype=dtype)
    scales = x.new_empty(rows, dtype=torch.float32) if dtype.itemsize == 1 else None
    columns = columns_for(card, y_width)
    launch(
        _prepare_kernel,
        (triton.cdiv(rows, card.rows),),
        *(aligned(x), y, scales, norm and norm.weight, orders, experts, factors),
        *(rows, width, y_width, rows // max(len(x), 1), norm.eps if norm else 0.0),
        STAGES=0 if factors is None else len(factors).bit_length() - 1,
        ROWS=card.rows,
        COLUMNS=columns,
        num_warps=8 if factors is None else max(1, columns // ROTATED_BY_A_WARP),
    )
    return Rows(y, scales)


@triton.jit(do_not_specialize=["rows", "copies"])
def _prepare_kernel(
    x, y, scales, weight, orders, experts, factors, rows, width, y_width, copies, eps,
    STAGES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    y += row * y_width
    if experts is None:
        x += row * width
    else:
        x += row // copies * width
        orders += tl.load(experts + row, mask=valid, other=0) * y_width
    index = tl.arange(0, COLUMNS)[None, :]
    values, gain = tl.full((ROWS, COLUMNS), 0, tl.float32), 1.0
    if weight is not None:
        squares = values
        for start in range(0, width, COLUMNS):
            column = start + index
            part = tl.load(x + column, mask=valid & (column < width), other=0.0).to(tl.float32)
            squares += part * part
        gain = inverse_rms(tl.sum(squares, 1, keep_dims=True), width, eps)

    end = y_width
    if scales is not None:
        largest = tl.full((ROWS, 1), 0, tl.int32)  # as an integer, NaN is the largest of all
        for start in range(0, y_width, COLUMNS):
            values = _columns(
                x, weight, orders, factors, gain, start + index, valid, width, y_width, STAGES
            )
            sizes = tl.abs(values).to(tl.int32, bitcast=True)
            largest = tl.maximum(largest, tl.max(sizes, 1, keep_dims=True))
        inverse = _store_scales(scales + row, valid, largest.to(tl.float32, bitcast=True), y)
        end = (y_width - 1) // COLUMNS * COLUMNS  # the last columns need not be computed again
        tl.store(y + end + index, _round(values * inverse, y), mask=valid & (end + index < y_width))
    for start in range(0, end, COLUMNS):
        column = start + index
        result = _columns(x, weight, orders, factors, gain, column, valid, width, y_width, STAGES)
        if scales is not None:
            tl.store(y + column, _round(result * inverse, y), mask=valid)
        else:
            tl.store(y + column, result, mask=valid & (column < y_width))


@triton.jit
def _columns(x, weight, orders, factors, gain, column, valid, width, y_width, STAGES: tl.constexpr):
    """These columns of the result, in float32."""
    source, wanted = column, column < width
    if orders is not None:
        source = tl.load(orders + column, mask=column < y_width, other=-1)
        wanted = source >= 0
    values = tl.load(x + source, mask=valid & wanted, other=0.0).to(tl.float32)
    if weight is not None:
        values = values * gain * tl.load(weight + source, mask=wanted, other=0.0)
    if factors is not None:
        values = _butterflies(values * tl.load(factors + (column & (1 << STAGES) - 1)), STAGES)
    return values


@triton.jit
def _butterflies(values, STAGES: tl.constexpr):
    """Each block of 2 ** STAGES columns times Sylvester's matrix, as in `hadamard`.

    A sum over pairs keeps the layout. With `split` and `join`, Triton 3.6 may copy a row to every
    thread, and take minutes to compile.
    """
    is_second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(STAGES):
        pairs = values.reshape(values.numel >> stage + 1, 2, 1 << stage)
        sums = tl.sum(pairs, 1, keep_dims=True)
        values = tl.fma(pairs, tl.where(is_second, -2.0, 0.0), sums).reshape(values.shape)
    return values


@triton.jit
def _store_scales(scales, valid, largest, y):
    """Returns their inverses. No byte can show that a row is not finite, so its scale does."""
    TOP: tl.constexpr = 127.0 if y.dtype.element_ty == tl.int8 else 448.0
    bounded = tl.maximum(largest, LEAST_RANGE)
    tl.store(scales, tl.where(largest < INFINITY, bounded / TOP, float("nan")), mask=valid)
    return TOP / bounded


@triton.jit
def _round(values, y):
    """To the nearest value of y's type, with ties to even."""
    if y.dtype.element_ty == tl.int8:  # the sum's lowest byte, since conversions are slow
        rounded = (values + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED:  # its own conversion mishandles carries and subnormals
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
        half = ((values + shift - shift) / 256).to(tl.float16).to(tl.int16, bitcast=True)
        rounded = (half >> 8 & 0x80 | half >> 7 & 0x7F).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    else:
        rounded = values.to(tl.float8e4nv)
    return rounded
