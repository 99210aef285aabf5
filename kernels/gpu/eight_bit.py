"""Weights for the 8-bit tensor cores, which multiply them by rows rounded to int8 or FP8.

Bytes lie row by row, as floats do, and the tensor cores read them from shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels import fp8
from batchmill.kernels.gpu.launch import INTERPRETED, add_product
from batchmill.kernels.weights import Encoding, Weight

CHUNK = 128  # rows are padded to a multiple of this, so that no tile is ragged
SUMMED_INPUTS = tl.constexpr(fp8.SUMMED_INPUTS)
_MOST_INPUTS = 1 << 17  # more products of 127 and 128 could overflow an int32


def fits_int8(weight: Weight) -> bool:
    """Whether each row is a scale times int8 values, for inputs that one scale can serve."""
    form = weight.format
    is_int8 = (form.bits, form.group_size, form.shared_zero) == (8, None, 128)
    return form.rotation > 1 and is_int8 and weight.inputs <= _MOST_INPUTS


def pack_codes(weight: Weight, device: torch.device) -> Tensor:
    codes, padding = weight.codes.to(device), (0, -weight.inputs % CHUNK)
    if weight.encoding is Encoding.FP8:
        return pad(codes, padding).view(torch.float8_e4m3fn)
    return pad(codes ^ 128, padding).view(torch.int8)


def pack_scales(weight: Weight, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """The scales that the loop over K applies, as float32 [groups, N], and each output's."""
    assert weight.scales is not None
    scales = weight.scales.to(device, torch.float32)
    if weight.encoding is Encoding.FP8:
        return scales.T.contiguous(), scales.new_ones(len(scales))
    return None, scales[:, 0]


@triton.jit
def fp8_product(a, b):
    tl.static_assert(a.shape[1] == SUMMED_INPUTS, "another depth would change the sum's bits")
    if INTERPRETED:  # its own conversion mishandles subnormals
        zeros = tl.full((a.shape[0], b.shape[1]), 0, tl.float32)
        product = add_product(zeros, _widen(a), _widen(b))
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def _widen(values):
    bits = values.to(tl.int8, bitcast=True).to(tl.int16)
    return (bits << 7 & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
