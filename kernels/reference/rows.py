"""Operations on single rows, and the fixed tile that makes their bits repeat."""

from collections.abc import Callable

import torch
from torch import Tensor

from batchmill.kernels.interface import Norm

TILE_ROWS = 32


def by_tiles(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a row-wise operation in float32, to fresh tiles that all have the same shape."""
    results = []
    for rows in x.split(TILE_ROWS):
        tile = torch.zeros(TILE_ROWS, x.shape[1], device=x.device)
        tile[: len(rows)] = rows
        results.append(operation(tile)[: len(rows)])
    return torch.cat(results)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    mean_square = (x * x).mean(-1, keepdim=True)
    # A sum that overflows would scale the row to zeros, and hide the fault.
    mean_square = mean_square.where(mean_square.isfinite(), torch.nan)
    return x / (mean_square + norm.eps).sqrt() * norm.weight.to(x)


def gated_activation(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return gate / (1 + (-gate).exp()) * up
