"""Norms, gates and the mixing of experts."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.activations import Activation
from batchmill.kernels.cpu.arrays import Array, as_array, new
from batchmill.kernels.ops.router import RouterSpec


def rms_norm(native: ModuleType, norm: tuple[Array | None, float], x: Tensor) -> Tensor:
    y, results = new(torch.float32, *x.shape)
    native.normalize(x.numpy(), results, *norm)
    return y


def layer_norm(
    native: ModuleType, norm: tuple[Array | None, float], bias: Array | None, x: Tensor
) -> Tensor:
    y, results = new(torch.float32, *x.shape)
    native.layer_norm(x.numpy(), results, *norm, bias)
    return y


def gated_activation(native: ModuleType, activation: Activation, x: Tensor) -> Tensor:
    y, results = new(torch.float32, len(x), x.shape[1] // 2)
    native.gate(x.numpy(), results, activation)
    return y


def soft_cap(native: ModuleType, cap: float, x: Tensor) -> Tensor:
    y, results = new(torch.float32, *x.shape)
    native.soft_cap(x.numpy(), results, cap)
    return y


class CpuRouter:
    def __init__(self, native: ModuleType, spec: RouterSpec) -> None:
        self._native = native
        self._slots = spec.slots
        self._renormalize = spec.renormalize
        self._bias = as_array(spec.sigmoid_bias, torch.float32)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts, chosen = new(torch.int32, len(logits), self._slots)
        shares, weights = new(torch.float32, len(logits), self._slots)
        self._native.route(logits.numpy(), chosen, weights, self._renormalize, self._bias)
        return experts, shares

    def add_to(self, residual: Tensor, outputs: Tensor, shares: Tensor, scale: float = 1.0) -> None:
        self._native.mix(residual.numpy(), outputs.numpy(), shares.numpy(), scale)
