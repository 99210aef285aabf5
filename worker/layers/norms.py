"""Norms that no projection takes in: after a branch, and over columns that ranks may share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchmill.kernels.ops.rows import Norm, RowKernel
from batchmill.worker.checkpoint.matrix import span
from batchmill.worker.layers.block import BuildContext
from batchmill.worker.layers.parallel import Branch, Rank


@dataclass(frozen=True)
class SummedBranches:
    """Adds norm(the sum of the branches). Each sees the input before any has added to it."""

    branches: list[Branch]
    norm: RowKernel | None

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        total = torch.zeros_like(residual)
        for branch in self.branches:
            branch.add_to(total, x)
        total = self.norm(total) if self.norm else total
        residual += total if scale == 1 else total * scale


@dataclass(frozen=True)
class GroupNorm:
    """RMSNorm of each group of `size` columns, for this rank's columns."""

    unweighted: RowKernel
    size: int
    weight: Tensor  # of this rank's columns
    columns: range
    rank: Rank
    copies: int  # how many neighbouring ranks hold the same columns

    def __call__(self, x: Tensor) -> Tensor:
        rows, own = len(x), slice(None)
        x = x.float().contiguous()
        if len(self.columns) % self.size:  # a group spans ranks
            x, own = self.rank.gather(x)[:: self.copies].transpose(0, 1), span(self.columns)
        return self.unweighted(x.reshape(-1, self.size)).view(rows, -1)[:, own] * self.weight


def make_group_norm(context: BuildContext, whole: Norm, heads: int, groups: int = 1) -> GroupNorm:
    """`whole` has a weight for each column of all the heads, of which this rank holds some."""
    rank, width = context.rank, len(whole.weight)
    size, columns = width // groups, rank.shard(heads, width // heads)
    unweighted = context.backend.make(Norm(torch.ones(size), whole.eps))
    copies = max(1, rank.count // heads)
    return GroupNorm(unweighted, size, whole.weight[span(columns)], columns, rank, copies)
