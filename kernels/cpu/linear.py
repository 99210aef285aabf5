"""Matrix products. `native/matrix.h` has the layout that weights are packed into."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels import lattice
from batchmill.kernels.cpu.arrays import as_array, new, norm_arguments, rotation_argument
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.weights import Encoding, Weight, pack_bits, unpack_bits

Storage = IntEnum(
    "Storage", "FLOAT32 BFLOAT16 FLOAT16 FP8 INT8 INT4 ODD_INT4 TWO_LEVEL_INT4 FP4", start=0
)
Arithmetic = IntEnum(
    "Arithmetic",
    "FLOAT_PRODUCTS SHORT_PRODUCTS BFLOAT_PRODUCTS BYTE_PRODUCTS ROW_BYTE_PRODUCTS",
    start=0,
)

_BYTE_ZERO = 128
_LARGEST_QUARTER = 11
_SLAB_ROWS = 256  # widened at once


class CpuLinear:
    def __init__(self, native: ModuleType, projection: Projection, dtype: torch.dtype) -> None:
        dtype = torch.float32 if projection.full_precision else dtype
        self._multiply = native.multiply
        biases = None if projection.bias is None else projection.bias[None]
        self._matrix = _pack(native, [projection.weight], biases, projection, dtype)
        rotation = rotation_argument(projection.weight.rotation)
        self._inputs = *norm_arguments(projection.norm), rotation
        self._width = projection.weight.outputs // (2 if projection.gated else 1)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numpy()
        y, results = new(torch.float32, len(rows), self._width)
        self._multiply(self._matrix, rows, results, *self._inputs, None, False, 1.0)
        return y

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self._multiply(self._matrix, x.numpy(), residual.numpy(), *self._inputs, None, True, scale)


class CpuGroupedLinear:
    def __init__(self, native: ModuleType, spec: GroupedProjection, dtype: torch.dtype) -> None:
        self._multiply = native.multiply
        self._matrix = _pack(native, spec.experts, spec.biases, spec, dtype)
        self._rotate = native.rotate
        self._rotation = rotation_argument(spec.experts[0].rotation)
        self._width = spec.experts[0].outputs // (2 if spec.gated else 1)

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        pairs = experts.numpy().reshape(-1)
        y, results = new(torch.float32, len(pairs), self._width)
        rotation = self._rotation
        if rotation is not None and len(x) < len(pairs):  # once a token, not once for each expert
            x = x.clone()
            self._rotate(x.numpy(), rotation)
            rotation = None
        self._multiply(self._matrix, x.numpy(), results, None, 0.0, rotation, pairs, False, 1.0)
        return y


def _pack(
    native: ModuleType,
    experts: Sequence[Weight],
    biases: Tensor | None,
    spec: Projection | GroupedProjection,
    dtype: torch.dtype,
) -> object:
    first = experts[0]
    matrix = native.new_matrix(
        _storage(first),
        min(_arithmetic(expert, dtype) for expert in experts),
        len(experts),
        first.outputs,
        first.inputs,
        first.group_size or first.inputs,
        spec.gated,
        first.order is not None,
        spec.activation,
        isinstance(spec, Projection) and spec.gelu,
    )
    for index, weight in enumerate(map(_widened, experts)):
        zeros = None
        if weight.scales is not None:
            zeros = torch.as_tensor(weight.zeros).expand(weight.scales.shape)
        row_scales = weight.row_scales
        if weight.encoding is Encoding.FP4:
            given = weight.global_scales
            row_scales = torch.ones(weight.outputs, 1) if given is None else given
        native.pack_expert(
            matrix,
            index,
            weight.codes.contiguous().view(torch.uint8).numpy(),
            as_array(weight.scales, torch.float32),
            as_array(zeros, torch.uint8),
            as_array(row_scales, torch.float32),
            as_array(weight.order, torch.int32),
            as_array(None if biases is None else biases[index], torch.float32),
        )
    return matrix


def _storage(weight: Weight) -> Storage:
    match weight.encoding:
        case Encoding.FLOAT:
            return Storage[str(weight.codes.dtype).removeprefix("torch.").upper()]
        case Encoding.INT if weight.row_scales is not None:
            return Storage.TWO_LEVEL_INT4
        case Encoding.INT:
            return Storage.INT8 if weight.bits == 8 else Storage.INT4
        case Encoding.FP8:
            return Storage.FP8
        case Encoding.FP4:
            return Storage.FP4
        case Encoding.E8P:
            return Storage.ODD_INT4


def _arithmetic(weight: Weight, dtype: torch.dtype) -> Arithmetic:
    """The fastest that is allowed. The kernels step down if they lack it for this storage."""
    if dtype == torch.float32:
        return Arithmetic.FLOAT_PRODUCTS
    if weight.encoding is Encoding.FLOAT:
        return Arithmetic.BFLOAT_PRODUCTS if dtype == torch.bfloat16 else Arithmetic.SHORT_PRODUCTS
    if weight.bits <= 4 or torch.as_tensor(weight.zeros).eq(_BYTE_ZERO).all():
        return Arithmetic.ROW_BYTE_PRODUCTS if weight.rotation > 1 else Arithmetic.BYTE_PRODUCTS
    return Arithmetic.FLOAT_PRODUCTS


def _widened(weight: Weight) -> Weight:
    """Codes of 2 and 3 bits as nibbles. A lattice value is (2 * nibble - 11) / 4."""
    if weight.bits >= 4:
        return weight
    assert weight.scales is not None
    slabs = weight.codes.split(_SLAB_ROWS)
    if weight.encoding is Encoding.INT:
        nibbles = (unpack_bits(slab, weight.bits, weight.inputs) for slab in slabs)
        scales, zeros = weight.scales, weight.zeros
    else:
        nibbles = ((lattice.decode(slab) + _LARGEST_QUARTER) >> 1 for slab in slabs)
        scales, zeros = weight.scales.float() / 4, _LARGEST_QUARTER
    codes = torch.cat([pack_bits(slab, 4) for slab in nibbles])
    return replace(weight, bits=4, codes=codes, scales=scales, zeros=zeros)
