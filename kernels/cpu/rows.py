"""Norms, gates and the mixing of experts."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import new, norm_arguments
from batchmill.kernels.ops.rows import Norm


class CpuNorm:
    def __init__(self, native: ModuleType, norm: Norm) -> None:
        self._native = native
        self._norm = norm_arguments(norm)

    def __call__(self, x: Tensor) -> Tensor:
        y, results = new(torch.float32, *x.shape)
        self._native.normalize(x.numpy(), results, *self._norm)
        return y


class CpuGate:
    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def __call__(self, x: Tensor) -> Tensor:
        y, results = new(torch.float32, len(x), x.shape[1] // 2)
        self._native.gate(x.numpy(), results)
        return y


class CpuRouter:
    def __init__(self, native: ModuleType, slots: int, renormalize: bool) -> None:
        self._native = native
        self._slots = slots
        self._renormalize = renormalize

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts, chosen = new(torch.int32, len(logits), self._slots)
        shares, weights = new(torch.float32, len(logits), self._slots)
        self._native.route(logits.numpy(), chosen, weights, self._renormalize)
        return experts, shares

    def add_to(self, residual: Tensor, outputs: Tensor, shares: Tensor, scale: float = 1.0) -> None:
        self._native.mix(residual.numpy(), outputs.numpy(), shares.numpy(), scale)
