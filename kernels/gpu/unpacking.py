"""Turns packed codes into a tile of weights, in registers. `packing.py` gives the layout.

Codes are handled in pairs, one in each half of an int32, which halves the instructions.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu import packing

PADDED_INPUTS = tl.constexpr(packing.PADDED_INPUTS)


@triton.jit
def unpack_tile(
    codes, group_scales, codebook, outputs, inputs, group_size, n, k,
    ENCODING: tl.constexpr, BITS: tl.constexpr, SCALE_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Rows `n` and columns k to k + DEPTH of a matrix, without their row scales.

    SCALE_WIDTH divides both DEPTH and `group_size`, so each SCALE_WIDTH columns share one scale.
    """
    if ENCODING == "e8p":
        pairs = _load_e8p_pairs(_load_words(codes, outputs, n, k, 2, DEPTH), codebook)
    elif BITS == 3:
        upper_plane = codes + (inputs + PADDED_INPUTS - 1) // PADDED_INPUTS * 8 * outputs
        pairs = _load_pairs(codes, outputs, n, k, 2, DEPTH)
        pairs |= _load_pairs(upper_plane, outputs, n, k, 1, DEPTH) << 2
    else:
        pairs = _load_pairs(codes, outputs, n, k, BITS, DEPTH)

    group = (k + SCALE_WIDTH * tl.arange(0, DEPTH // SCALE_WIDTH)) // group_size
    if ENCODING == "fp4":
        both = tl.load(group_scales + ((group >> 1)[None, :] * outputs + n[:, None]))
        both >>= (group & 1)[None, :] * DTYPE.primitive_bitwidth
    else:
        both = tl.load(group_scales + (group[None, :] * outputs + n[:, None]))
    scale, zero = _halves(both, DTYPE)
    if ENCODING == "fp8":
        values = _widen_fp8(pairs, DTYPE).reshape(n.shape[0], DEPTH // SCALE_WIDTH, SCALE_WIDTH)
    elif ENCODING == "fp4":
        values = _widen_fp4(pairs, DTYPE).reshape(n.shape[0], DEPTH // SCALE_WIDTH, SCALE_WIDTH)
    else:
        values = _to_floats(pairs, BITS, DTYPE).reshape(
            n.shape[0], DEPTH // SCALE_WIDTH, SCALE_WIDTH
        )
        values -= zero[:, :, None]
    return (values * scale[:, :, None]).reshape(n.shape[0], DEPTH)


@triton.jit
def _load_words(codes, outputs, n, k, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """The chunks that hold columns k to k + DEPTH, as [rows, chunks, 4]."""
    chunk = tl.arange(0, (DEPTH * BITS + 127) // 128)[:, None, None]
    codes += (k // (128 // BITS)).to(tl.int64) * outputs * 4
    words = tl.load(codes + ((chunk * outputs + n[None, :, None]) * 4 + tl.arange(0, 4)))
    return words.permute(1, 0, 2)


@triton.jit
def _load_pairs(codes, outputs, n, k, BITS: tl.constexpr, DEPTH: tl.constexpr):
    words = _load_words(codes, outputs, n, k, BITS, DEPTH)
    if DEPTH * BITS < 128:  # the tile is only a part of its chunk
        words >>= k * BITS % 128 // 8
    shifts = BITS * tl.arange(0, DEPTH // words.shape[1] // 8)
    # With a reshape for this new axis, Triton 3.6 sends the tile through shared memory.
    fields = words[:, :, None, :] >> shifts[None, None, :, None]
    return fields.reshape(n.shape[0], DEPTH // 2) & ((1 << BITS) - 1) * 0x10001


@triton.jit
def _load_e8p_pairs(words, codebook):
    """Codes of 4 * value + 15, from words of two E8P indices."""
    index = tl.join(words, words >> 16).reshape(words.shape[0], 8 * words.shape[1])
    nibbles = tl.load(codebook + (index >> 8 & 255)) ^ tl.load(codebook + 256 + (index & 255))
    fields = nibbles[:, :, None] >> 4 * tl.arange(0, 4)[None, None, :]
    return (fields.reshape(index.shape[0], 4 * index.shape[1]) & 0x000F000F) << 1


@triton.jit
def _to_floats(pairs, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """Each code plus a constant, exactly. The code becomes the mantissa of a power of two."""
    if tl.float32 == DTYPE:
        values = tl.join(pairs & 0xFFFF, pairs >> 16).to(tl.float32)
    elif tl.float16 == DTYPE:
        values = _as_floats(pairs | 0x64006400, DTYPE)  # 1024 + code
    elif BITS < 8:
        values = _as_floats(pairs | 0x43004300, DTYPE)  # 128 + code
    else:  # bfloat16 has room for seven bits. The eighth chooses to take off 128 or 256.
        values = _as_floats(pairs & 0x007F007F | 0x43004300, DTYPE)
        values -= _as_floats(pairs & 0x00800080 ^ 0x43804380, DTYPE)
    return values


@triton.jit
def _widen_fp8(pairs, DTYPE: tl.constexpr):
    """Shift the fields into a wider float, with no FP8 hardware. The scales fix the bias."""
    signs, magnitudes = (pairs & 0x00800080) << 8, pairs & 0x007F007F
    if tl.bfloat16 == DTYPE:
        values = _as_floats(signs | magnitudes << 4, DTYPE)
    else:
        values = _as_floats(signs | magnitudes << 7, tl.float16).to(DTYPE)
    return values


@triton.jit
def _widen_fp4(pairs, DTYPE: tl.constexpr):
    """As `_widen_fp8` does."""
    signs, magnitudes = (pairs & 0x00080008) << 12, pairs & 0x00070007
    if tl.bfloat16 == DTYPE:
        values = _as_floats(signs | magnitudes << 6, DTYPE)
    else:
        values = _as_floats(signs | magnitudes << 9, tl.float16).to(DTYPE)
    return values


@triton.jit
def _as_floats(pairs, DTYPE: tl.constexpr):
    low, high = _halves(pairs, DTYPE)
    return tl.join(low, high)


@triton.jit
def _halves(words, DTYPE: tl.constexpr):
    """The two floats whose bits an integer holds."""
    if tl.float32 == DTYPE:
        low, high = words.to(tl.int32), (words >> 32).to(tl.int32)
    else:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
