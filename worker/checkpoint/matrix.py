"""A linear layer as read from a checkpoint, and lossless ways to cut and join weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchmill.kernels.weights import Weight, pack_bits, unpack_bits


class Side(NamedTuple):
    """One side of a QuIP# layer: a factor for each value, and the rotation R ⊗ H of them all."""

    factors: Tensor  # float32 [n]
    rotation: Tensor  # R, float32 [r, r]
    size: int  # of R ⊗ H; n, or n padded with zeros


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: Weight
    bias: Tensor | None = None
    sides: tuple[Side, Side] | None = None  # QuIP#: the input's, then the output's
    # Groups formed out of order (act-order) are shared among ranks whole. Such a share reads these
    # inputs of the full layer, rather than a run of them.
    scattered_inputs: Tensor | None = None


def span(run: range) -> slice:
    return slice(run.start, run.stop)


def take_codes(codes: Tensor, bits: int, columns: Tensor) -> Tensor:
    """Some columns of packed codes, packed again."""
    per_byte = 8 // bits
    if 8 % bits or len(columns) % per_byte:
        return pack_bits(unpack_bits(codes, bits, codes.shape[1] * 8 // bits)[:, columns], bits)
    # No code straddles two bytes, so they can move without being unpacked, which is far quicker.
    result = codes.new_zeros(len(codes), len(columns) // per_byte)
    for field, sources in enumerate(columns.view(-1, per_byte).T):
        moved = codes.gather(1, (sources // per_byte).expand(result.shape))
        moved >>= (sources % per_byte * bits).to(torch.uint8)
        moved &= (1 << bits) - 1
        result.add_(moved, alpha=1 << field * bits)
    return result


def take_groups(table: Tensor, group_size: int, columns: range) -> tuple[Tensor, int]:
    """The scales or zero points of a run of columns, and their group size.

    A run that starts inside a group gets smaller groups, which repeat their values.
    """
    if columns.start // group_size == columns[-1] // group_size:
        size = len(columns)
    else:
        size = math.gcd(group_size, columns.start)
    firsts = torch.arange(columns.start, columns.stop, size, device=table.device)
    return table[:, firsts // group_size], size


def can_stack(matrices: Sequence[Matrix]) -> bool:
    first = matrices[0].weight

    def same_order(other: Tensor | None) -> bool:
        return first.order is None or other is None or torch.equal(first.order, other)

    return all(
        matrix.sides is None
        and matrix.weight.format == first.format
        and same_order(matrix.weight.order)
        for matrix in matrices
    )


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of them all, if `can_stack`."""
    if len(matrices) == 1:
        return matrices[0]
    weights = [matrix.weight for matrix in matrices]
    names = weights[0].row_tables
    weight = weights[0].with_tables(
        {name: torch.cat([part.row_tables[name] for part in weights]) for name in names}
    )
    return Matrix(weight, stack_biases(matrices))


def stack_biases(matrices: Sequence[Matrix]) -> Tensor | None:
    """One after another, with zeros for a matrix that has none."""
    if all(matrix.bias is None for matrix in matrices):
        return None
    device = matrices[0].weight.codes.device
    return torch.cat(
        [
            torch.zeros(m.weight.outputs, device=device) if m.bias is None else m.bias
            for m in matrices
        ]
    )
