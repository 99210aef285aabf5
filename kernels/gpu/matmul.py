"""The one matmul kernel: every weight format, with or without experts.

It computes W · xᵀ. Hopper reads only the left operand from registers, where weights are unpacked,
and only the right one may be as narrow as a small batch. One program sums all of K, in order.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import add_product
from batchmill.kernels.gpu.rows import silu_product
from batchmill.kernels.gpu.unpacking import unpack_tile


@triton.jit(do_not_specialize=["rows", "group_size", "experts", "pairs_per_row", "accumulate"])
def matmul_kernel(
    x, y, codes, groups, lookup, gains, bias, sorted_pairs, first_pairs,
    rows, inputs, outputs, width, group_size, codes_stride, groups_stride, experts,
    pairs_per_row, scale, accumulate,
    ENCODING: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    GATED: tl.constexpr, EXPERTS: tl.constexpr, RAGGED: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """y[rows, width] = scale * gate(gains * (W · x) + bias), added to y if `accumulate`.

    The grid is (row tile in its band, output tile, band). EXPERTS is 0 for a single matrix, and
    RAGGED says that DEPTH does not divide `inputs`.
    """
    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if EXPERTS:
        expert, first, end = _find_run(first_pairs, experts, row_tile, EXPERTS, ROWS)
    else:
        expert, first, end = 0, row_tile * ROWS, rows
    if first >= end:
        return
    row, real = _rows(sorted_pairs, first, end, ROWS)
    if EXPERTS:
        row //= pairs_per_row
        codes += expert * codes_stride
        gains += expert * outputs
        if ENCODING != "float":
            groups += expert * groups_stride

    # Outputs past the end wrap round, so that loads need no mask. They are not stored.
    lane = tl.arange(0, OUTPUTS)
    if GATED:  # by eights, which puts a gate and its partner in one thread
        n = (tl.program_id(1) * (OUTPUTS // 2) + lane // 16 * 8 + lane % 8) % width
        n += lane // 8 % 2 * width
    else:
        n = (tl.program_id(1) * OUTPUTS + lane) % width

    column = tl.arange(0, DEPTH)
    x += row.to(tl.int64) * inputs + column[:, None]
    if ENCODING == "float":
        codes += n.to(tl.int64)[:, None] * inputs + column[None, :]
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    tl.assume(inputs > 0)  # a path round the loop makes ptxas serialize Hopper's multiplies
    for k in range(0, inputs, DEPTH):
        if RAGGED:
            inside = k + column < inputs
            x_tile = tl.load(x + k, mask=real & inside[:, None], other=0.0)
        else:
            x_tile = tl.load(x + k, mask=real, other=0.0)
        if ENCODING != "float":
            weights = unpack_tile(
                codes, groups, lookup, outputs, inputs, group_size, n, tl.cast(k, tl.int32),
                ENCODING, BITS, SPAN, DEPTH, x_tile.dtype,
            )  # fmt: skip
        elif RAGGED:
            weights = tl.load(codes + k, mask=inside[None, :], other=0.0)
        else:
            weights = tl.load(codes + k)
        total = add_product(total, weights.to(x_tile.dtype), x_tile)

    total = total * tl.load(gains + n)[:, None] + tl.load(bias + n)[:, None]
    if GATED:
        gate, up = total.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        total = silu_product(gate, up).reshape(OUTPUTS // 2, ROWS)
    if y.dtype.element_ty == tl.float32 and ROWS >= 128:  # at once, this would spill registers
        early, late = total.reshape(total.shape[0], 2, ROWS // 2).permute(0, 2, 1).split()
        _store(y, early, sorted_pairs, first, end, width, scale, accumulate)
        _store(y, late, sorted_pairs, first + ROWS // 2, end, width, scale, accumulate)
    else:
        _store(y, total, sorted_pairs, first, end, width, scale, accumulate)


@triton.jit
def _rows(sorted_pairs, first, end, ROWS: tl.constexpr):
    """The rows of y that a tile computes, and which of them are real."""
    row = first + tl.arange(0, ROWS)
    real = row < end
    if sorted_pairs is not None:
        row = tl.load(sorted_pairs + row, mask=real, other=0)
    return row[None, :], real[None, :]


@triton.jit
def _store(y, total, sorted_pairs, first, end, width, scale, accumulate):
    row, real = _rows(sorted_pairs, first, end, total.shape[1])
    column = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    y += row.to(tl.int64) * width + column
    if y.dtype.element_ty == tl.float32:
        total = total * scale + tl.load(y, mask=real & (column < width * accumulate), other=0.0)
    tl.store(y, total, mask=real & (column < width))


@triton.jit
def _find_run(first_pairs, experts, row_tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """A row tile's expert, its first sorted pair, and the end of that expert's pairs.

    Each expert's pairs are padded to whole tiles. A spare tile gets an empty run.
    """
    expert = tl.arange(0, EXPERTS)
    first = tl.load(first_pairs + expert, mask=expert < experts, other=0)
    end = tl.load(first_pairs + expert + 1, mask=expert < experts, other=0)
    tiles = (end - first + ROWS - 1) // ROWS
    tile = row_tile - (tl.cumsum(tiles, 0) - tiles)  # counted from each expert's first
    mine = ((tile >= 0) & (tile < tiles)).to(tl.int32)
    return (
        tl.sum(mine * expert, 0).to(tl.int64),
        tl.sum(mine * (first + tile * ROWS), 0),
        tl.sum(mine * end, 0),
    )
