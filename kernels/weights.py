"""The one representation of a weight matrix, which every checkpoint format converts into.

A matrix W has N outputs and K inputs. Column j of its codes belongs to input `order[j]`, and

    W[n, order[j]] = scales[n, g] * (value of code [n, j] - zeros[n, g]),  g = j // group_size

If `rotation` is over 1, that formula gives W with each row rotated, as `kernels.hadamard` defines.
A back end rotates its inputs likewise, and may then round them to int8 with one scale for each row.

Back ends repack it for their own tiles, and keep it packed.

A 4-bit weight with `row_scales` has two-level scales, like llama.cpp's K-quants. Its groups are
sub-blocks of 16, each scale is its row's scale times an integer multiplier from 1 to 17, and
multiplier * (code - zero) lies within ±127. A back end may multiply it as per-channel int8.

An FP4 weight's scales are values that bfloat16 holds exactly, so back ends keep them in 16 bits.
Each row of W is also multiplied by its entry of `global_scales`, if there are any.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

SUB_BLOCK = 16
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Encoding(Enum):
    """What a code means."""

    FLOAT = "float"  # the weight itself, in float16, bfloat16 or float32; no scales
    INT = "int"  # an unsigned integer of 2, 3, 4 or 8 bits
    FP8 = "fp8"  # a float8_e4m3fn byte
    FP4 = "fp4"  # e2m1: a sign, above three bits that select from FP4_MAGNITUDES
    E8P = "e8p"  # 16 bits that select 8 values from QuIP#'s E8P12 lattice; 2 bits a weight


class Format(NamedTuple):
    """The traits of a weight that select a kernel branch: all but its size and values."""

    encoding: Encoding
    bits: int
    float_dtype: torch.dtype | None  # of FLOAT codes
    group_size: int | None  # None: one scale for each output
    shared_zero: int | None  # None: a zero point for each group
    reordered: bool
    two_level: bool = False  # it has `row_scales`
    rotation: int = 1

    def __str__(self) -> str:
        if self.encoding is Encoding.FLOAT:
            return str(self.float_dtype).removeprefix("torch.")
        name = f"int{self.bits}" if self.encoding is Encoding.INT else self.encoding.value
        traits = {
            f"g{self.group_size}": self.group_size is not None,
            "asym": self.shared_zero is None,
            "reordered": self.reordered,
            "multiplied": self.two_level,
            f"rotated{self.rotation}": self.rotation > 1,
        }
        return "-".join([name, *(trait for trait, holds in traits.items() if holds)])


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix as this module's docstring defines it."""

    encoding: Encoding
    bits: int
    inputs: int  # K
    codes: Tensor  # FLOAT: [N, K]. Otherwise uint8 [N, ceil(K * bits / 8)], as `pack_bits` packs
    scales: Tensor | None = None  # float [N, ceil(K / group_size)]
    zeros: Tensor | int = 0  # uint8 of the scales' shape, or one value for all. INT only
    group_size: int | None = None  # None: all K inputs
    order: Tensor | None = None  # int32 [K]. None: 0, 1, 2, …
    row_scales: Tensor | None = None  # float32 [N, 1]
    global_scales: Tensor | None = None  # float32 [N, 1]. FP4 only
    rotation: int = 1  # the width of the Hadamard blocks. INT only, and never with an `order`

    @staticmethod
    def dense(matrix: Tensor) -> "Weight":
        return Weight(Encoding.FLOAT, 8 * matrix.element_size(), matrix.shape[1], matrix)

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def format(self) -> Format:
        return Format(
            self.encoding,
            self.bits,
            self.codes.dtype if self.encoding is Encoding.FLOAT else None,
            self.group_size,
            self.zeros if isinstance(self.zeros, int) else None,
            self.order is not None,
            self.row_scales is not None,
            self.rotation,
        )

    @property
    def row_tables(self) -> dict[str, Tensor]:
        """The fields that have a row for each output."""
        names = "codes", "scales", "zeros", "row_scales", "global_scales"
        fields = {name: getattr(self, name) for name in names}
        return {name: table for name, table in fields.items() if isinstance(table, Tensor)}

    def with_tables(self, tables: dict[str, Tensor]) -> "Weight":
        return replace(self, **tables)  # type: ignore[arg-type]

    def take_rows(self, rows: slice | Tensor) -> "Weight":
        tables = self.row_tables.items()
        return self.with_tables({name: table[rows].contiguous() for name, table in tables})

    def __post_init__(self) -> None:
        if self.encoding is Encoding.FLOAT:
            _expect("codes", self.codes, (self.outputs, self.inputs))
            return
        _expect("codes", self.codes, (self.outputs, -(-self.inputs * self.bits // 8)))
        groups = (self.outputs, -(-self.inputs // (self.group_size or self.inputs)))
        _expect("scales", self.scales, groups)
        if isinstance(self.zeros, Tensor):
            _expect("zero points", self.zeros, groups)
        if self.order is not None:
            _expect("input order", self.order, (self.inputs,))
        if self.rotation > 1 and (self.order is not None or self.inputs % self.rotation):
            raise ValueError("a rotation needs whole blocks of inputs, in their own order")
        if self.global_scales is not None:
            _expect("global scales", self.global_scales, (self.outputs, 1))
            if self.encoding is not Encoding.FP4:
                raise ValueError("only FP4 has global scales")
        if self.row_scales is not None:
            _expect("row scales", self.row_scales, (self.outputs, 1))
            if (self.bits, self.group_size) != (4, SUB_BLOCK):
                raise ValueError(f"two-level scales need 4 bits, in groups of {SUB_BLOCK}")


def _expect(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    found = None if tensor is None else list(tensor.shape)
    if found != list(shape):
        raise ValueError(f"the weight's {name} should have shape {list(shape)}, not {found}")


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Rows of unsigned values as little-endian bit streams: [N, K] -> uint8 [N, ceil(K*bits/8)]."""
    rows, count = values.shape
    if bits == 8:
        return values.to(torch.uint8).contiguous()
    fields = torch.nn.functional.pad(values.to(torch.uint8), (0, -count % 8)).view(rows, -1, 8)
    stream = fields.new_zeros(rows, fields.shape[1], bits)  # eight values fill `bits` bytes
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        stream[..., byte] |= fields[..., index] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= fields[..., index] >> (8 - shift)
    return stream.view(rows, -1)[:, : -(-count * bits // 8)].contiguous()


def unpack_bits(codes: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack_bits`: the first `count` values of each row, as uint8."""
    rows, length = codes.shape
    if bits == 8:
        return codes[:, :count]
    stream = torch.nn.functional.pad(codes, (0, -length % bits)).reshape(rows, -1, bits)
    fields = stream.new_empty(rows, stream.shape[1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = stream[..., byte] >> shift
        if shift + bits > 8:
            field |= stream[..., byte + 1] << (8 - shift)
        fields[..., index] = field & ((1 << bits) - 1)
    return fields.view(rows, -1)[:, :count]
