"""Repacks weights for the matmul. `unpacking.py` reads this layout; `eight_bit.py` has its own.

Codes lie in chunks of 16 bytes, as [chunks, N, 4] int32. Read as eight 16-bit lanes, a chunk holds
its code j in lane j % 8, field j // 8. That matches the tensor cores' fragment layout, so each
thread unpacks whole words, two codes at a time, with no exchange between threads.

3-bit codes are split into a 2-bit plane and a 1-bit plane. E8P indices stay in their own order.
FP4 has no zero points, so one integer of `group_scales` holds the scales of two groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from batchmill.kernels import hadamard, lattice
from batchmill.kernels.gpu import eight_bit
from batchmill.kernels.weights import Encoding, Weight, pack_bits, unpack_bits

PADDED_INPUTS = 128  # packed rows are padded to a multiple of this
PADDED_GROUP = 16  # and groups to a multiple of this, the depth of a tensor core
ONE_GROUP = 1 << 30  # the group size of a weight with one scale for each output


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """E matrices of one shape and format, on the device."""

    row_dtype: torch.dtype  # of the rows that they are multiplied by
    encoding: Encoding
    bits: int  # of a packed code; 0 for FLOAT
    group_size: int
    inputs: int  # of those rows, with any padding
    outputs: int
    codes: Tensor  # FLOAT: [E, N, K]. Otherwise int32 [E, chunks, N, 4]
    group_scales: Tensor | None  # [E, groups, N]: a scale and a zero point packed in one integer
    row_scales: Tensor  # float32 [E, N]: each output's scale, applied after the sum
    orders: Tensor | None  # int32 [E, K]; -1 for an input that is always 0
    codebook: Tensor | None  # for E8P
    factors: Tensor | None  # of the rotation


def pack_weights(
    weights: Sequence[Weight], device: torch.device, dtype: torch.dtype
) -> PackedWeights:
    """`dtype` is the type that the matmul multiplies in, which may be int8 or FP8."""
    weights = [_pad_groups(weight) for weight in weights]
    first = weights[0]
    inputs = first.inputs
    if dtype.itemsize == 1:
        inputs += -inputs % eight_bit.CHUNK
        codes = _stack([eight_bit.pack_codes(weight, device) for weight in weights])
        by_group, by_row = zip(*(eight_bit.pack_scales(w, device) for w in weights), strict=True)
        group_scales, row_scales = None if by_group[0] is None else _stack(by_group), _stack(by_row)
    elif first.encoding is Encoding.FLOAT:
        stored = first.codes.dtype if dtype == torch.float32 else dtype
        codes = _stack([weight.codes.to(device, stored) for weight in weights])
        group_scales, row_scales = None, torch.ones(len(weights), first.outputs, device=device)
    else:
        codes = _stack([_pack_codes(weight, device) for weight in weights])
        scales = [_pack_scales(weight, device, dtype) for weight in weights]
        group_scales, row_scales = (_stack(part) for part in zip(*scales, strict=True))
    return PackedWeights(
        dtype,
        first.encoding,
        0 if first.encoding is Encoding.FLOAT else first.bits,
        _group_size(first),
        inputs,
        first.outputs,
        codes,
        group_scales,
        row_scales,
        _stack_orders(weights, device),
        _e8p_codebook(device) if first.encoding is Encoding.E8P else None,
        hadamard.factors(first.rotation).to(device) if first.rotation > 1 else None,
    )


def _pad_groups(weight: Weight) -> Weight:
    """The same matrix, with unused columns that pad each group, and then each row."""
    size = _group_size(weight)
    if weight.scales is None or size % PADDED_GROUP == 0:
        return weight
    padded_size = size + -size % PADDED_GROUP
    more_groups = (0, -weight.scales.shape[1] % (PADDED_INPUTS // PADDED_GROUP))
    scales, zeros = pad(weight.scales, more_groups), weight.zeros
    index = torch.arange(scales.shape[1] * padded_size, device=weight.codes.device)
    column = index // padded_size * size + index % padded_size
    valid = (index % padded_size < size) & (column < weight.inputs)
    column = column.where(valid, 0)
    values = unpack_bits(weight.codes, weight.bits, weight.inputs)[:, column]
    order = column if weight.order is None else weight.order.to(column)[column]
    return replace(
        weight,
        inputs=len(index),
        codes=pack_bits(values, weight.bits),
        scales=scales,
        zeros=zeros if isinstance(zeros, int) else pad(zeros, more_groups),
        group_size=padded_size,
        order=order.where(valid, -1),
    )


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """A single tensor is not copied, so that a tied embedding is held once."""
    return tensors[0].contiguous()[None] if len(tensors) == 1 else torch.stack(tuple(tensors))


def _stack_orders(weights: Sequence[Weight], device: torch.device) -> Tensor | None:
    if all(weight.order is None for weight in weights):
        return None
    orders = [torch.arange(w.inputs) if w.order is None else w.order for w in weights]
    return _stack([order.to(device, torch.int32) for order in orders])


def _group_size(weight: Weight) -> int:
    size = weight.group_size
    return size if size and size < weight.inputs else ONE_GROUP


def _pack_codes(weight: Weight, device: torch.device) -> Tensor:
    codes = weight.codes.to(device)
    padding = -weight.inputs % PADDED_INPUTS
    if weight.encoding is Encoding.E8P:
        stream = pad(codes, (0, padding // 4))
    else:
        values = pad(unpack_bits(codes, weight.bits, weight.inputs), (0, padding))
        if weight.bits == 3:
            stream = torch.cat([_into_lanes(values & 3, 2), _into_lanes(values >> 2, 1)], dim=1)
        else:
            stream = _into_lanes(values, weight.bits)
    words = stream.contiguous().view(torch.int32)
    return words.view(weight.outputs, -1, 4).transpose(0, 1).contiguous()


def _into_lanes(values: Tensor, bits: int) -> Tensor:
    by_lane = values.reshape(len(values), -1, 16 // bits, 8).transpose(2, 3)
    return pack_bits(by_lane.flatten(1), bits)


def _pack_scales(weight: Weight, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Split the scales into a float32 scale for each row and relative ones of at most 1.

    The relative scales then fit `dtype`'s range. A row with several groups gets a power of two,
    so that dividing by it loses no bits.
    """
    assert weight.scales is not None
    scales = weight.scales.to(device, torch.float32)
    if scales.shape[1] == 1:
        row_scales, relative = scales, torch.ones_like(scales)
    else:
        row_scales = scales.abs().amax(1, keepdim=True).log2().ceil().clamp(-126, 127).exp2()
        relative = scales / row_scales
    padded_inputs = weight.inputs + -weight.inputs % PADDED_INPUTS
    missing = triton.cdiv(padded_inputs, _group_size(weight)) - scales.shape[1]
    if weight.encoding is Encoding.FP4:
        if weight.global_scales is not None:
            row_scales = row_scales * weight.global_scales.to(device)
        relative = relative * (2.0**126 if dtype == torch.bfloat16 else 2.0**14)  # exponent bias
        relative = pad(relative, (0, missing + (missing + scales.shape[1]) % 2))
        return _as_integers(relative.reshape(len(scales), -1, 2).to(dtype)), row_scales[:, 0]

    zeros = torch.zeros_like(scales) + torch.as_tensor(weight.zeros).to(device)
    if weight.encoding is Encoding.FP8:
        relative = relative * (2.0**120 if dtype == torch.bfloat16 else 2.0**8)  # exponent bias
    else:
        zeros += _unpacked_zero(weight.bits, dtype)
    if weight.encoding is Encoding.E8P:
        row_scales, zeros = row_scales / 4, zeros + 15

    halves = pad(torch.stack([relative, zeros], dim=2).to(dtype), (0, 0, 0, missing))
    return _as_integers(halves), row_scales[:, 0]


def _as_integers(halves: Tensor) -> Tensor:
    """Pairs of floats [N, count, 2] as integers [count, N]."""
    wide = torch.int64 if halves.dtype == torch.float32 else torch.int32
    return halves.contiguous().view(wide)[..., 0].T.contiguous()


def _unpacked_zero(bits: int, dtype: torch.dtype) -> int:
    """What `unpacking._to_floats` makes of the code 0."""
    if dtype == torch.bfloat16:
        return -128 if bits == 8 else 128
    return 1024 if dtype == torch.float16 else 0


@cache
def _e8p_codebook(device: torch.device) -> Tensor:
    """int32 [512]. Entry (index >> 8), xor entry (256 + index % 256), is eight nibbles.

    A nibble is (4 * value + 15) / 2, so that a change of sign flips its upper three bits.
    """
    nibbles = (lattice.quarters() + 15) // 2
    by_lane = torch.cat([nibbles[:, 0::2], nibbles[:, 1::2]], dim=1)
    words = pack_bits(by_lane, 4).view(torch.int32)[:, 0]
    return torch.cat([words[::256], words[:256] ^ words[0]]).to(device)
