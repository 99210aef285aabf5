"""The one matmul kernel: every weight format, with or without experts.

It computes W · xᵀ. Hopper reads only the left operand from registers, where weights are unpacked,
and only the right one may be as narrow as a small batch. One program sums all of K, in order.

The type of x chooses the tensor cores. Products of int8 have an exact int32 sum. Those of FP8 are
summed in fewer bits than float32 has, so each 128 of them start from 0, and join a float32 sum.

Only what changes the loop over K is compiled in. Experts and epilogues are branches outside it, so
all of a model's products share one compiled kernel for each tile.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.eight_bit import fp8_product
from batchmill.kernels.gpu.launch import add_product
from batchmill.kernels.gpu.rows import activate
from batchmill.kernels.gpu.unpacking import unpack_tile

# The epilogues: what is done with the accumulator.
CAST = tl.constexpr(0)  # store it in y's type
GATED = tl.constexpr(1)  # store activation(first half) * second half, in y's type
FLOAT32 = tl.constexpr(2)  # store it in float32, whatever the type of the pointer y
ACCUMULATE = tl.constexpr(3)  # add it times `scale` to y, which is float32


@triton.jit(
    do_not_specialize=[
        "rows", "outputs", "width", "group_size", "scales_stride", "experts", "pairs_per_row",
        "epilogue",
    ]
)  # fmt: skip
def matmul_kernel(
    x, x_scales, y, codes, group_scales, codebook, row_scales, bias, sorted_pairs, first_pairs,
    rows, inputs, outputs, width, y_stride, group_size, codes_stride, scales_stride, experts,
    pairs_per_row, scale, epilogue, slope, cubic, limit, offset, times_gate,
    ENCODING: tl.constexpr, BITS: tl.constexpr, SCALE_WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr, RAGGED: tl.constexpr, WAITS: tl.constexpr, OPAQUE: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """y[rows, width] = row_scales * (W · x) * x_scales + bias, and then the `epilogue`.

    The grid is (row tile in its band, output tile, band). `experts` is 0 for a single matrix, and
    at most EXPERTS. RAGGED says that DEPTH does not divide `inputs`. WAITS finishes each product
    before the next weights are unpacked. OPAQUE hides where the weights came from, so that Triton
    does not prefetch them. The rows of y are written up to `y_stride`; the values past `width` are
    undefined.
    """
    row_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if experts > 0:
        expert, first, end = _find_expert(first_pairs, experts, row_tile, EXPERTS, ROWS)
    else:
        expert, first, end = tl.cast(0, tl.int64), row_tile * ROWS, rows
    if first >= end:
        return
    row, valid = _rows(sorted_pairs, experts, first, end, ROWS)
    row //= pairs_per_row
    codes += expert * codes_stride
    row_scales += expert * outputs
    bias += expert * outputs
    if group_scales is not None:
        group_scales += expert * scales_stride

    # Outputs past the end wrap round, so that loads need no mask. They are not stored.
    index = tl.arange(0, OUTPUTS)
    if epilogue == GATED:  # interleave gate and up by eights, so that one thread holds both
        n = (tl.program_id(1) * (OUTPUTS // 2) + index // 16 * 8 + index % 8) % width
        n += index // 8 % 2 * width
    else:
        n = (tl.program_id(1) * OUTPUTS + index) % width

    UNPACKS: tl.constexpr = codes.dtype.element_ty == tl.int32
    INTEGERS: tl.constexpr = x.dtype.element_ty == tl.int8
    column = tl.arange(0, DEPTH)
    x += row.to(tl.int64) * inputs + column[:, None]
    if not UNPACKS:
        codes += n.to(tl.int64)[:, None] * inputs + column[None, :]
    acc = tl.full((OUTPUTS, ROWS), 0, tl.int32 if INTEGERS else tl.float32)
    tl.assume(inputs > 0)  # if the loop could be skipped, ptxas would serialize Hopper's multiplies
    for k in range(0, inputs, DEPTH):
        if RAGGED:
            inside = k + column < inputs
            x_tile = tl.load(x + k, mask=valid & inside[:, None], other=0.0)
        else:
            x_tile = tl.load(x + k, mask=valid, other=0.0)
        if UNPACKS:
            weights = unpack_tile(
                codes, group_scales, codebook, outputs, inputs, group_size, n, tl.cast(k, tl.int32),
                ENCODING, BITS, SCALE_WIDTH, DEPTH, x_tile.dtype,
            )  # fmt: skip
        elif RAGGED:
            weights = tl.load(codes + k, mask=inside[None, :], other=0.0)
        else:
            weights = tl.load(codes + k)
        if OPAQUE:
            weights = tl.inline_asm_elementwise(
                "", "=r,0,r", [weights, weights], weights.dtype, True, 4
            )
        if INTEGERS:
            acc = tl.dot(weights, x_tile, acc, out_dtype=tl.int32)
        elif x_scales is not None:
            block_scales = tl.load(group_scales + (k // group_size * outputs + n))[:, None]
            acc = tl.fma(fp8_product(weights, x_tile), block_scales, acc)
        else:
            acc = add_product(acc, weights.to(x_tile.dtype), x_tile)
        if WAITS:  # Triton waits for the tensor cores wherever the sum is used
            acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, False, 1)

    if x_scales is not None:
        acc = acc.to(tl.float32) * tl.load(x_scales + row, mask=valid, other=0.0)
    acc = acc * tl.load(row_scales + n)[:, None] + tl.load(bias + n)[:, None]
    target = (sorted_pairs, experts, end, y_stride)
    if epilogue == GATED:
        gate, up = acc.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        result = activate(gate, up, slope, cubic, limit, offset, times_gate)
        _store(y, result.reshape(OUTPUTS // 2, ROWS), first, target)
    elif y.dtype.element_ty != tl.float32 and epilogue == CAST:
        _store(y, acc, first, target)
    else:
        float_y = y.to(tl.pointer_type(tl.float32))
        if ROWS >= 64:  # in halves, to save registers
            first_half, second_half = acc.reshape(OUTPUTS, 2, ROWS // 2).permute(0, 2, 1).split()
            for start in range(first, tl.minimum(end, first + ROWS), ROWS // 2):
                _store(float_y, first_half, start, target, scale, epilogue == ACCUMULATE)
                first_half = second_half
        else:
            _store(float_y, acc, first, target, scale, epilogue == ACCUMULATE)


@triton.jit
def _rows(sorted_pairs, experts, first, end, ROWS: tl.constexpr):
    """The rows of y that a tile computes, and which of them exist."""
    row = first + tl.arange(0, ROWS)
    valid = row < end
    row = tl.load(sorted_pairs + row, mask=row < tl.where(experts > 0, end, 0), other=row)
    return row[None, :], valid[None, :]


@triton.jit
def _store(y, acc, first, target, scale=None, adds=None):
    sorted_pairs, experts, end, y_stride = target
    row, valid = _rows(sorted_pairs, experts, first, end, acc.shape[1])
    column = tl.program_id(1) * acc.shape[0] + tl.arange(0, acc.shape[0])[:, None]
    y += row.to(tl.int64) * y_stride + column
    if scale is not None:
        kept = valid & (column < y_stride * adds.to(tl.int32))
        acc = acc * scale + tl.load(y, mask=kept, other=0.0)
    tl.store(y, acc, mask=valid & (column < y_stride))


@triton.jit
def _find_expert(first_pairs, experts, row_tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """A row tile's expert, its first sorted pair, and the end of that expert's pairs.

    Each expert's pairs are padded to whole tiles. A spare tile gets an empty range.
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
