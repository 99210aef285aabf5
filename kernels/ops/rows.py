"""Norms and activations, and the fixed tile that makes a reference batch-invariant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.activations import SILU, Activation
from batchmill.kernels.interface import KernelSpec

TILE_ROWS = 32


class RowKernel(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Map each row of [T, width] on its own."""


@dataclass(frozen=True, eq=False)
class Norm(KernelSpec[RowKernel]):
    """RMSNorm: x / sqrt(mean(x²) + eps) * weight, in float32."""

    weight: Tensor
    eps: float

    def label(self) -> str:
        return f"rms_norm {len(self.weight)}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> RowKernel:
        return lambda x: by_tiles(lambda tile: rms_norm(tile, self), x)


@dataclass(frozen=True, eq=False)
class LayerNorm(KernelSpec[RowKernel]):
    """RMSNorm of x - mean(x), plus a bias, in float32."""

    weight: Tensor
    bias: Tensor
    eps: float

    def label(self) -> str:
        return f"layer_norm {len(self.weight)}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> RowKernel:
        norm, bias = Norm(self.weight, self.eps), self.bias.to(device)
        return partial(by_tiles, lambda x: rms_norm(x - x.mean(-1, keepdim=True), norm) + bias)


@dataclass(frozen=True)
class GatedActivation(KernelSpec[RowKernel]):
    """[T, 2 * width] -> [T, width]: activation(first half) * second half."""

    width: int
    activation: Activation = SILU

    def label(self) -> str:
        return f"gated_activation {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> RowKernel:
        return lambda x: by_tiles(lambda tile: gated_activation(tile, self.activation), x)


@dataclass(frozen=True)
class SoftCap(KernelSpec[RowKernel]):
    """cap * tanh(x / cap), in float32. An infinity becomes NaN, so that the fault stays visible."""

    width: int
    cap: float

    def label(self) -> str:
        return f"soft_cap {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> RowKernel:
        return lambda x: by_tiles(lambda t: (t / self.cap).tanh() * self.cap + (t - t), x)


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


def gated_activation(x: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, offset, times_gate = activation
    gate, up = x.chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + offset
    denominator = 1 + (-gate * (slope + cubic * gate * gate)).exp()
    result: Tensor = (gate if times_gate else 1) / denominator * up
    return result
