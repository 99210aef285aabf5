"""Tensor parallelism: one process's part of a model.

A rank holds some of each layer's heads and a slice of each MLP and expert. Embeddings, norms,
routers and the head are whole on every rank, and so are the residual stream and the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor


class Branch(Protocol):
    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """residual += scale * f(x). The two may be the same tensor."""


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    # [...] -> [count, ...]: every rank's, in rank order. The next call may overwrite it.
    gather: Callable[[Tensor], Tensor]

    def shard(self, items: int, item_size: int = 1) -> range:
        """This rank's run of `items`. With fewer items than ranks, neighbours hold the same one."""
        first = items * self.index // self.count
        return range(first * item_size, (first + max(1, items // self.count)) * item_size)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum over all ranks, in rank order. NCCL's order would depend on the batch."""
        return reduce(torch.add, self.gather(partial).unbind())

    def summed(self, part: Branch, scattered_inputs: Tensor | None = None) -> Branch:
        return part if self.count == 1 else SummedOverRanks(part, self, scattered_inputs)


SINGLE_RANK = Rank(0, 1, lambda tensor: tensor[None])


@dataclass(frozen=True)
class SummedOverRanks:
    """A branch of which each rank computes a part."""

    part: Branch
    rank: Rank
    scattered_inputs: Tensor | None = None  # under act-order: the inputs that this rank needs

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        if self.scattered_inputs is not None:
            whole = self.rank.gather(x).transpose(0, 1).flatten(1)
            x = whole.index_select(1, self.scattered_inputs)
        partial = torch.zeros_like(residual)
        self.part.add_to(partial, x, scale)
        residual += self.rank.all_reduce(partial)
