"""What kernels that map each row on its own share, and two of them: the gate and the soft cap."""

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
