"""Tensor parallelism: one process's share of a model.

A rank holds some of each layer's heads and a slice of each MLP and expert. Embeddings, norms,
routers and the head are whole on every rank, and so are the residual stream and the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.models.config import ModelConfig


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    # [...] -> [count, ...]: every rank's, in rank order. The next call may overwrite it.
    gather: Callable[[Tensor], Tensor]

    def share(self, items: int, item_size: int = 1) -> range:
        """This rank's run of `items`. With fewer items than ranks, neighbours hold the same one."""
        first = items * self.index // self.count
        return range(first * item_size, (first + max(1, items // self.count)) * item_size)

    def total(self, partial: Tensor) -> Tensor:
        """The sum over all ranks, in rank order: an all-reduce's order depends on the size."""
        return reduce(torch.add, self.gather(partial).unbind())


ALONE = Rank(0, 1, lambda tensor: tensor[None])


class ImpossibleSplit(ModelUnavailable):
    """The worker's setting does not suit this model, which another worker may well run."""


def check_split(config: ModelConfig, count: int) -> None:
    experts = config.experts
    widths = [experts.width, experts.shared_width or 0] if experts else []
    if not experts or len(experts.layers) < config.layers:
        widths.append(config.mlp_width)
    possible = [
        ranks
        for ranks in range(1, config.heads + 1)
        if all(size % ranks == 0 for size in (config.heads, *widths))
        and (config.kv_heads % ranks == 0 or ranks % config.kv_heads == 0)
    ]
    if count not in possible:
        raise ImpossibleSplit(
            f"This model's {config.heads} heads, {config.kv_heads} KV heads and MLP width of "
            f"{' and '.join(str(width) for width in widths if width)} cannot be split over {count} "
            f"devices. Set --tensor-parallel to one of: {', '.join(map(str, possible))}."
        )
