"""The heads' norms and RoPE, and the write of keys and values to the KV cache."""

import triton
import triton.language as tl

from batchmill.kernels.gpu.kv_cache import BLOCK_TOKENS, page_of, rotated, scales_of, to_int8
from batchmill.kernels.gpu.launch import INFINITY
from batchmill.kernels.gpu.rows import inverse_rms


@triton.jit(
    do_not_specialize=["rows", "table_width", "heads", "kv_heads"],
    do_not_specialize_on_alignment=["positions", "sequence_of_row", "block_tables"],
)
def rope_and_cache_kernel(
    qkv, queries, query_scales, output, cache, rotary, factors, query_norm, key_norm, value_norm,
    positions, sequence_of_row, block_tables, rows, table_width, query_eps, key_eps, value_eps,
    heads, kv_heads, HEAD_DIM: tl.constexpr, VECTORS: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, DISTANCE: tl.constexpr, PAGE: tl.constexpr, HADAMARD: tl.constexpr,
):  # fmt: skip
    """The first programs take VECTORS queries each, and the rest as many keys with their values.

    HALF is HEAD_DIM / 2, rounded up to a power of two. RoPE turns PAIRS pairs, whose dimensions are
    DISTANCE apart. `kv_heads` is 0 if the rows hold queries alone.

    With `query_scales`, every head is stored in int8, and its scale is its largest magnitude.
    Queries and keys are first rotated, in blocks of HADAMARD.
    """
    query_programs = (rows * heads + VECTORS - 1) // VECTORS
    is_query = tl.program_id(0) < query_programs
    vector = (tl.program_id(0) - tl.where(is_query, 0, query_programs)) * VECTORS
    vector += tl.arange(0, VECTORS)[:, None]
    row = vector // tl.where(is_query, heads, kv_heads)
    position = tl.load(positions + row, mask=row < rows, other=-1)
    dim = tl.arange(0, HALF)[None, :]
    inside = (row < rows) & (dim < HEAD_DIM // 2)
    active = inside & (position >= 0)
    qkv += row.to(tl.int64) * ((heads + 2 * kv_heads) * HEAD_DIM)
    if rotary is not None:
        rotary += position.to(tl.int64) * (2 * PAIRS) + dim

    if is_query:
        qkv += vector % heads * HEAD_DIM
        first, second = _load_normed(qkv, query_norm, query_eps, dim, active, HEAD_DIM, DISTANCE)
        first, second = _rotate(first, second, rotary, dim, active, PAIRS)
        if query_scales is not None:
            first, second = rotated(first, second, factors, HADAMARD)
            good = _are_finite(first, second, output)
            first, second, scale = to_int8(first, second, good)
            tl.store(query_scales + vector, tl.where(good, scale, float("nan")), position >= 0)
        offsets = vector.to(tl.int64) * HEAD_DIM + dim
        _store_halves(queries + offsets, first, second, active, HEAD_DIM)
        _store_halves(output + offsets, 0.0, 0.0, inside & (position < 0), HEAD_DIM)
    else:
        kv_head = vector % kv_heads
        qkv += (heads + kv_head) * HEAD_DIM
        first, second = _load_normed(qkv, key_norm, key_eps, dim, active, HEAD_DIM, DISTANCE)
        first, second = _rotate(first, second, rotary, dim, active, PAIRS)
        first, second = rotated(first, second, factors, HADAMARD)
        qkv += kv_heads * HEAD_DIM
        low, high = _load_normed(qkv, value_norm, value_eps, dim, active, HEAD_DIM, HEAD_DIM // 2)

        sequence = tl.load(sequence_of_row + row, mask=position >= 0, other=0)
        entry = sequence * table_width + position // BLOCK_TOKENS
        block = tl.load(block_tables + entry, mask=position >= 0, other=0)
        page, slot = page_of(cache, block, kv_head, kv_heads, PAGE), position % BLOCK_TOKENS

        # 0 * NaN is NaN, so a bad value would reach rows that give it no weight. A bad key reaches
        # only those that see it. So a fault in either is stored as a NaN key and a zero value.
        good = _are_finite(first, second, output) & _are_finite(low, high, output)
        if query_scales is not None:
            first, second, key_scale = to_int8(first, second, good)
            low, high, value_scale = to_int8(low, high, good)
            scales = scales_of(page, slot, HEAD_DIM)
            tl.store(scales, tl.where(good, key_scale, float("nan")), mask=position >= 0)
            tl.store(scales + 1, value_scale, mask=position >= 0)
        else:
            first = tl.where(good, first, float("nan"))
            low, high = tl.where(good, low, 0.0), tl.where(good, high, 0.0)
        keys = page + slot * HEAD_DIM + dim
        _store_halves(keys, first, second, active, HEAD_DIM)
        _store_halves(keys + BLOCK_TOKENS * HEAD_DIM, low, high, active, HEAD_DIM)


@triton.jit
def _load_normed(head, norm, eps, dim, active, HEAD_DIM: tl.constexpr, DISTANCE: tl.constexpr):
    """A head as pairs. Queries and keys are stored in this order, which leaves their product."""
    low, high = dim, dim + HEAD_DIM // 2
    if DISTANCE != HEAD_DIM // 2:
        low = tl.where(dim < DISTANCE, dim, dim + DISTANCE)
        high = tl.where(dim < DISTANCE, dim + DISTANCE, high)
    first = tl.load(head + low, mask=active, other=0.0).to(tl.float32)
    second = tl.load(head + high, mask=active, other=0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        factor = inverse_rms(squares, HEAD_DIM, eps)
        first = first * factor * tl.load(norm + low, mask=dim < HEAD_DIM // 2, other=0.0)
        second = second * factor * tl.load(norm + high, mask=dim < HEAD_DIM // 2, other=0.0)
    return first, second


@triton.jit
def _rotate(first, second, rotary, dim, active, PAIRS: tl.constexpr):
    if rotary is not None:
        cos = tl.load(rotary, mask=active & (dim < PAIRS), other=1.0)
        sin = tl.load(rotary + PAIRS, mask=active & (dim < PAIRS), other=0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _are_finite(first, second, output):
    """For each head, whether all of it is finite in the output's type."""
    first = first.to(output.dtype.element_ty).to(tl.float32)
    second = second.to(output.dtype.element_ty).to(tl.float32)
    finite = (tl.abs(first) < INFINITY) & (tl.abs(second) < INFINITY)
    return tl.min(finite.to(tl.int32), 1, keep_dims=True) == 1


@triton.jit
def _store_halves(head, first, second, mask, HEAD_DIM: tl.constexpr):
    tl.store(head, first, mask=mask)
    tl.store(head + HEAD_DIM // 2, second, mask=mask)
