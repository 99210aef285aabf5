"""Kernels that map each row on its own: RMSNorm, reordering, activations and the soft cap."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.activations import Activation
from batchmill.kernels.gpu.launch import INFINITY, launch
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.ops.rows import Norm

ALIGNMENT = 16  # bytes


def aligned(tensor: Tensor) -> Tensor:
    """The tensor made contiguous, and copied if it starts at an unaligned address.

    Triton would compile another variant for such a pointer, which no check has run.
    """
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def floats_on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else aligned(tensor.to(device, torch.float32))


def norm_on(device: torch.device, norm: Norm) -> Norm:
    return Norm(aligned(norm.weight.to(device, torch.float32)), float(norm.eps))


def activation_arguments(activation: Activation) -> dict[str, float]:
    """Triton compiles no variant for a float's value, so every activation shares one kernel."""
    return {name: float(value) for name, value in activation._asdict().items()}


def columns_for(card: Card, width: int) -> int:
    """How many of a row's columns a program takes at a time."""
    return min(card.columns, int(triton.next_power_of_2(width)))


def prepare_rows(
    card: Card,
    x: Tensor,
    dtype: torch.dtype,
    norm: Norm | None,
    orders: Tensor | None = None,
    experts: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Norm, reorder or rotate, and round the rows of x, in one pass.

    With `experts`, there is a row for each of them, in that expert's order. Where an order
    holds -1, the result is 0. `factors` are a rotation's, as `hadamard.factors` gives them.
    """
    x = aligned(x)
    if x.dtype == dtype and norm is None and orders is None and factors is None:
        return x
    rows, width = len(x if experts is None else experts), x.shape[1]
    y = x.new_empty(rows, width if orders is None else orders.shape[1], dtype=dtype)
    launch(
        _prepare_kernel,
        (triton.cdiv(rows, card.rows),),
        *(x, y, norm and norm.weight, orders, experts, factors),
        *(rows, width, y.shape[1], rows // max(len(x), 1), norm.eps if norm else 0.0),
        STAGES=0 if factors is None else len(factors).bit_length() - 1,
        ROWS=card.rows,
        COLUMNS=columns_for(card, width),
        num_warps=8,
    )
    return y


def gated_activation(card: Card, activation: Activation, x: Tensor) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    y = x.new_empty(rows, width)
    columns = columns_for(card, width)
    grid = (triton.cdiv(rows, card.rows), triton.cdiv(width, columns))
    options = activation_arguments(activation) | {"ROWS": card.rows, "COLUMNS": columns}
    launch(_gate_kernel, grid, aligned(x), y, rows, width, **options, num_warps=8)
    return y


def soft_cap(card: Card, cap: float, x: Tensor) -> Tensor:
    (rows, width), y = x.shape, x.new_empty(x.shape)
    columns = columns_for(card, width)
    grid = (triton.cdiv(rows, card.rows), triton.cdiv(width, columns))
    launch(_cap_kernel, grid, aligned(x), y, rows, width, cap, card.rows, columns, num_warps=8)
    return y


@triton.jit
def inverse_rms(sum_of_squares, width, eps):
    """The factor is NaN if the sum overflowed; otherwise the row would silently become zeros."""
    factor = tl.rsqrt(sum_of_squares / width + eps)
    return tl.where(sum_of_squares < INFINITY, factor, float("nan"))


@triton.jit
def activate(gate, up, slope, cubic, limit, offset, times_gate):
    """As `Activation` defines it. Unlike `tl.minimum`, these clamps keep a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + offset
    denominator = 1 + tl.exp(-gate * (slope + cubic * gate * gate))
    return tl.where(times_gate != 0, gate, 1.0) / denominator * up


@triton.jit
def program_rows(rows, ROWS: tl.constexpr):
    """This program's rows as an int64 column, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit(do_not_specialize=["rows", "copies"])
def _prepare_kernel(
    x, y, weight, orders, experts, factors, rows, width, y_width, copies, eps,
    STAGES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    if experts is None:
        x += row * width
    else:
        x += row // copies * width
        orders += tl.load(experts + row, mask=valid, other=0) * y_width
    if weight is not None:
        squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            values = tl.load(x + column, mask=valid & (column < width), other=0.0).to(tl.float32)
            squares += values * values
        factor = inverse_rms(tl.sum(squares, 1, keep_dims=True), width, eps)
    for start in range(0, y_width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = column < y_width
        source, wanted = column, inside
        if orders is not None:
            source = tl.load(orders + column, mask=inside, other=-1)
            wanted = source >= 0
        values = tl.load(x + source, mask=valid & wanted, other=0.0).to(tl.float32)
        if weight is not None:
            values = values * factor * tl.load(weight + source, mask=wanted, other=0.0)
        if factors is not None:
            values = _butterflies(values * tl.load(factors + column % (1 << STAGES)), STAGES)
        tl.store(y + row * y_width + column, values, mask=valid & inside)


@triton.jit
def _butterflies(values, STAGES: tl.constexpr):
    """Each block of 2 ** STAGES columns times Sylvester's matrix, as in `hadamard`."""
    blocks = values.reshape(values.numel >> STAGES, 1 << STAGES)
    for _ in tl.static_range(STAGES):
        even, odd = blocks.reshape(blocks.shape[0], blocks.shape[1] // 2, 2).split()
        blocks = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(blocks.shape)
    return blocks.reshape(values.shape)


@triton.jit(do_not_specialize=["rows"])
def _gate_kernel(
    x, y, rows, width, slope, cubic, limit, offset, times_gate,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    x += row * 2 * width + column
    gate = tl.load(x, mask=inside).to(tl.float32)
    up = tl.load(x + width, mask=inside).to(tl.float32)
    result = activate(gate, up, slope, cubic, limit, offset, times_gate)
    tl.store(y + row * width + column, result, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _cap_kernel(x, y, rows, width, cap, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, valid = program_rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    values = tl.load(x + row * width + column, mask=inside, other=0.0)
    capped = cap - 2 * cap / (1 + tl.exp(values * (2 / cap)))
    capped = tl.where(tl.abs(values) < INFINITY, capped, float("nan"))
    tl.store(y + row * width + column, capped, mask=inside)
