"""The one matmul kernel: every weight format, with or without experts.

It computes W · xᵀ. Hopper reads only the left operand from registers, where weights are unpacked,
and only the right one may be as narrow as a small batch. One program sums all of K, in order.

Only what changes the loop over K is compiled in. Experts and endings are branches outside it, so
all of a model's products share one compiled kernel for each tile.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import add_product
from batchmill.kernels.gpu.rows import silu_product
from batchmill.kernels.gpu.unpacking import unpack_tile

# How a product ends.
ROUNDED = tl.constexpr(0)  # in x's type
GATED = tl.constexpr(1)  # likewise, once its halves have merged as silu(first) * second
WIDE = tl.constexpr(2)  # in float32, whatever the type of the pointer y
ADDED = tl.constexpr(3)  # likewise, times `scale` and on top of what y holds


@triton.jit(
    do_not_specialize=[
        "rows", "outputs", "width", "group_size", "groups_stride", "experts", "pairs_per_row",
        "ending",
    ]
)  # fmt: skip
def matmul_kernel(
    x, y, codes, groups, lookup, gains, bias, sorted_pairs, first_pairs,
    rows, inputs, outputs, width, y_stride, group_size, codes_stride, groups_stride, experts,
    pairs_per_row, scale, ending,
    ENCODING: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    EXPERTS: tl.constexpr, RAGGED: tl.constexpr, WAITS: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """y[rows, width] = gains * (W · x) + bias, and then the `ending`.

    The grid is (row tile in its band, output tile, band). `experts` is 0 for a single matrix, and
    at most EXPERTS. RAGGED says that DEPTH does not divide `inputs`. WAITS ends each product before
    the next weights are unpacked. The rows of y are written up to `y_stride`, with nonsense past
    `width`.
    """
    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if experts > 0:
        expert, first, end = _find_run(first_pairs, experts, row_tile, EXPERTS, ROWS)
    else:
        expert, first, end = tl.cast(0, tl.int64), row_tile * ROWS, rows
    if first >= end:
        return
    row, real = _rows(sorted_pairs, experts, first, end, ROWS)
    row //= pairs_per_row
    codes += expert * codes_stride
    gains += expert * outputs
    if ENCODING != "float":
        groups += expert * groups_stride

    # Outputs past the end wrap round, so that loads need no mask. They are not stored.
    lane = tl.arange(0, OUTPUTS)
    if ending == GATED:  # by eights, which puts a gate and its partner in one thread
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
        if WAITS:  # Triton waits for the tensor cores wherever the sum is used
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)

    total = total * tl.load(gains + n)[:, None] + tl.load(bias + n)[:, None]
    place = (sorted_pairs, experts, end, y_stride)
    if ending == GATED:
        gate, up = total.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        _store(y, silu_product(gate, up).reshape(OUTPUTS // 2, ROWS), first, place)
    elif y.dtype.element_ty != tl.float32 and ending == ROUNDED:
        _store(y, total, first, place)
    else:
        wide_y = y.to(tl.pointer_type(tl.float32))
        if ROWS >= 64:  # in halves, to save registers
            early, late = total.reshape(OUTPUTS, 2, ROWS // 2).permute(0, 2, 1).split()
            for start in range(first, tl.minimum(end, first + ROWS), ROWS // 2):
                _store(wide_y, early, start, place, scale, ending == ADDED)
                early = late
        else:
            _store(wide_y, total, first, place, scale, ending == ADDED)


@triton.jit
def _rows(sorted_pairs, experts, first, end, ROWS: tl.constexpr):
    """The rows of y that a tile computes, and which of them are real."""
    row = first + tl.arange(0, ROWS)
    real = row < end
    row = tl.load(sorted_pairs + row, mask=row < tl.where(experts > 0, end, 0), other=row)
    return row[None, :], real[None, :]


@triton.jit
def _store(y, total, first, place, scale=None, adds=None):
    sorted_pairs, experts, end, y_stride = place
    row, real = _rows(sorted_pairs, experts, first, end, total.shape[1])
    column = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    y += row.to(tl.int64) * y_stride + column
    if scale is not None:
        kept = real & (column < y_stride * adds.to(tl.int32))
        total = total * scale + tl.load(y, mask=kept, other=0.0)
    tl.store(y, total, mask=real & (column < y_stride))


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
