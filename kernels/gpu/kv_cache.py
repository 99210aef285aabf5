"""The KV cache's layout, and how a head is rounded to int8 for it.

The cache is [blocks, kv_heads] pages. A page holds its tokens' keys, and then their values. In
int8 there follows a pair of float32 for each token: its key's scale and its value's.
"""

import torch
import triton
import triton.language as tl

from batchmill.kernels import interface
from batchmill.kernels.ops.attention import AttentionSpec

BLOCK_TOKENS = tl.constexpr(interface.BLOCK_TOKENS)
INT8_MAX = tl.constexpr(127.0)
_LEAST_SCALE = tl.constexpr(1e-20)  # a query's multiplies the mask's infinity, so it cannot be 0


def page_size(spec: AttentionSpec) -> int:
    """In the cache's elements."""
    scale = torch.float32.itemsize if spec.int8_cache else 0
    return 2 * interface.BLOCK_TOKENS * (spec.head_dim + scale)


@triton.jit
def page_of(cache, block, kv_head, kv_heads, PAGE: tl.constexpr):
    return cache + (block.to(tl.int64) * kv_heads + kv_head) * PAGE


@triton.jit
def scales_of(page, slot, HEAD_DIM: tl.constexpr):
    return (page + 2 * BLOCK_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.float32)) + 2 * slot


@triton.jit
def rotated(first, second, factors, WIDTH: tl.constexpr):
    """Heads, in halves, after the rotation of `hadamard`. Each block lies half in either."""
    if WIDTH > 1:
        dim = tl.arange(0, first.shape[1])[None, :]
        first *= tl.load(factors + dim % (WIDTH // 2))
        second *= tl.load(factors + WIDTH // 2 + dim % (WIDTH // 2))
        first, second = first + second, first - second
        for stage in tl.static_range(WIDTH.bit_length() - 2):
            other = (dim ^ (1 << stage)).broadcast_to(first.shape)
            first = tl.gather(first, other, 1) + tl.where(dim < other, first, -first)
            second = tl.gather(second, other, 1) + tl.where(dim < other, second, -second)
    return first, second


@triton.jit
def to_int8(first, second, good):
    """Heads, in halves, as integers, and their largest magnitudes. Zeros where not `good`."""
    first, second = tl.where(good, first, 0.0), tl.where(good, second, 0.0)
    largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
    largest = tl.maximum(largest, _LEAST_SCALE)
    factor = INT8_MAX / largest
    return tl.floor(first * factor + 0.5), tl.floor(second * factor + 0.5), largest


@triton.jit
def widened(integers, DTYPE: tl.constexpr):
    """int8 as floats. For float16, setting the bits beats the card's slow conversion."""
    if tl.float16 == DTYPE:
        bits = integers.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480  # of 1152 + the integer
        floats = bits.to(tl.float16, bitcast=True) - 1152
    else:
        floats = integers.to(DTYPE)
    return floats
