"""QK norm and RoPE, and the write of keys and values to the KV cache."""

import triton
import triton.language as tl

from batchmill.kernels import interface
from batchmill.kernels.gpu.launch import INFINITY
from batchmill.kernels.gpu.rows import inverse_rms

BLOCK_TOKENS = tl.constexpr(interface.BLOCK_TOKENS)


@triton.jit
def key_offsets(block, kv_head, position, kv_heads, HEAD_DIM: tl.constexpr):
    """Where keys start in a cache of [blocks, kv_heads, 2, BLOCK_TOKENS, head_dim]."""
    head_block = block.to(tl.int64) * kv_heads + kv_head
    return (head_block * 2 * BLOCK_TOKENS + position % BLOCK_TOKENS) * HEAD_DIM


@triton.jit(
    do_not_specialize=["rows", "table_width", "heads", "kv_heads"],
    do_not_specialize_on_alignment=["positions", "sequence_of_row", "block_tables"],
)
def rope_and_cache_kernel(
    qkv, queries, output, cache, rotary, query_norm, key_norm,
    positions, sequence_of_row, block_tables, rows, table_width, query_eps, key_eps,
    heads, kv_heads, HEAD_DIM: tl.constexpr, VECTORS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """The first programs take VECTORS queries each, and the rest as many keys with their values.

    HALF is HEAD_DIM / 2, rounded up to a power of two.
    """
    query_programs = (rows * heads + VECTORS - 1) // VECTORS
    is_query = tl.program_id(0) < query_programs
    vector = (tl.program_id(0) - tl.where(is_query, 0, query_programs)) * VECTORS
    vector += tl.arange(0, VECTORS)[:, None]
    row = tl.where(is_query, vector // heads, vector // kv_heads)
    position = tl.load(positions + row, mask=row < rows, other=-1)
    dim = tl.arange(0, HALF)[None, :]
    inside = (row < rows) & (dim < HEAD_DIM // 2)
    active = inside & (position >= 0)
    qkv += row.to(tl.int64) * ((heads + 2 * kv_heads) * HEAD_DIM) + dim
    rotary += position.to(tl.int64) * HEAD_DIM + dim

    if is_query:
        qkv += vector % heads * HEAD_DIM
        first, second = _rotate(qkv, rotary, query_norm, query_eps, dim, active, HEAD_DIM)
        offsets = vector.to(tl.int64) * HEAD_DIM + dim
        _store_halves(queries + offsets, first, second, active, HEAD_DIM)
        _store_halves(output + offsets, 0.0, 0.0, inside & (position < 0), HEAD_DIM)
    else:
        kv_head = vector % kv_heads
        qkv += (heads + kv_head) * HEAD_DIM
        first, second = _rotate(qkv, rotary, key_norm, key_eps, dim, active, HEAD_DIM)
        low, high = _load_halves(qkv + kv_heads * HEAD_DIM, active, HEAD_DIM)

        # 0 * NaN is NaN, so a bad value would reach rows that give it no weight. A bad key reaches
        # only those that see it. So a fault in either is stored as a NaN key and a zero value.
        finite = _are_finite(first, second, cache) & _are_finite(low, high, cache)
        good = tl.min(finite.to(tl.int32), 1, keep_dims=True) == 1
        first = tl.where(good, first, float("nan"))
        low, high = tl.where(good, low, 0.0), tl.where(good, high, 0.0)

        sequence = tl.load(sequence_of_row + row, mask=position >= 0, other=0)
        entry = sequence * table_width + position // BLOCK_TOKENS
        block = tl.load(block_tables + entry, mask=position >= 0, other=0)
        keys = cache + key_offsets(block, kv_head, position, kv_heads, HEAD_DIM) + dim
        _store_halves(keys, first, second, active, HEAD_DIM)
        _store_halves(keys + BLOCK_TOKENS * HEAD_DIM, low, high, active, HEAD_DIM)


@triton.jit
def _rotate(head, rotary, norm, eps, dim, active, HEAD_DIM: tl.constexpr):
    first, second = _load_halves(head, active, HEAD_DIM)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        factor = inverse_rms(squares, HEAD_DIM, eps)
        first_weight, second_weight = _load_halves(norm + dim, dim < HEAD_DIM // 2, HEAD_DIM)
        first, second = first * factor * first_weight, second * factor * second_weight
    cos, sin = _load_halves(rotary, active, HEAD_DIM)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _are_finite(first, second, cache):
    """Whether both are finite in the cache's type."""
    first = first.to(cache.dtype.element_ty).to(tl.float32)
    second = second.to(cache.dtype.element_ty).to(tl.float32)
    return (tl.abs(first) < INFINITY) & (tl.abs(second) < INFINITY)


@triton.jit
def _load_halves(head, mask, HEAD_DIM: tl.constexpr):
    first = tl.load(head, mask=mask, other=0.0)
    second = tl.load(head + HEAD_DIM // 2, mask=mask, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_halves(head, first, second, mask, HEAD_DIM: tl.constexpr):
    tl.store(head, first, mask=mask)
    tl.store(head + HEAD_DIM // 2, second, mask=mask)
