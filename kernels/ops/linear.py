"""Matrix products. The reference widens the weight to float32, then multiplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels import hadamard, lattice
from batchmill.kernels.activations import SILU, Activation
from batchmill.kernels.interface import KernelSpec, labelled
from batchmill.kernels.ops.rows import Norm, by_tiles, gated_activation, rms_norm
from batchmill.kernels.weights import FP4_MAGNITUDES, Encoding, Weight, unpack_bits


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """[T, K] -> [T, N], or [T, N / 2] if gated."""

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """residual += scale * self(x), in place and without rounding self(x). Not if gated."""


class GroupedLinear(Protocol):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        """Multiply each (token, slot) pair by the matrix of its expert.

        experts: int32 [T, S].  x: [T, K], or [T * S, K] with a row for each pair.
        Returns [T * S, N], or [T * S, N / 2] if gated.
        """


@dataclass(frozen=True, eq=False)
class Projection(KernelSpec[Linear]):
    """y = W · norm(x) + bias. If `gated`, y's halves then merge as activation(first) * second."""

    weight: Weight
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False
    full_precision: bool = False  # round no weight, input or output: for routers and rotations
    float32_output: bool = False  # never round the outputs: for logits and partial sums
    activation: Activation = SILU
    gelu: bool = False  # y then goes through the exact GELU; not if gated

    def label(self) -> str:
        return labelled(
            f"linear {_describe(self.weight)}",
            norm=self.norm,
            bias=self.bias is not None,
            gated=self.gated,
            full_precision=self.full_precision,
            float32_output=self.float32_output,
            gelu=self.gelu,
        )

    def reference(self, device: torch.device, dtype: torch.dtype) -> Linear:
        return ReferenceLinear(self, device)


@dataclass(frozen=True, eq=False)
class GroupedProjection(KernelSpec[GroupedLinear]):
    """A projection for each expert. They share one shape and one format, but not their `order`."""

    experts: Sequence[Weight]
    gated: bool
    slots: int  # the experts that each token goes to
    activation: Activation = SILU
    biases: Tensor | None = None  # [experts, N]

    def label(self) -> str:
        name = f"grouped_linear {_describe(self.experts[0])} {self.slots} of {len(self.experts)}"
        return labelled(name, gated=self.gated, bias=self.biases is not None)

    def reference(self, device: torch.device, dtype: torch.dtype) -> GroupedLinear:
        biases = [None] * len(self.experts) if self.biases is None else list(self.biases)
        specs = (
            Projection(weight, bias, gated=self.gated, activation=self.activation)
            for weight, bias in zip(self.experts, biases, strict=True)
        )
        return partial(_by_expert, [ReferenceLinear(spec, device) for spec in specs])


def _describe(weight: Weight) -> str:
    return f"{weight.format} {weight.outputs}x{weight.inputs}"


def dequantize(weight: Weight) -> Tensor:
    """The float32 matrix [N, K] that a weight stands for."""
    match weight.encoding:
        case Encoding.FLOAT:
            return weight.codes.float()
        case Encoding.INT:
            values = unpack_bits(weight.codes, weight.bits, weight.inputs).float()
        case Encoding.FP8:
            values = weight.codes.view(torch.float8_e4m3fn).float()
        case Encoding.FP4:
            magnitudes = torch.tensor(FP4_MAGNITUDES, device=weight.codes.device)
            codes = unpack_bits(weight.codes, 4, weight.inputs)
            values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        case Encoding.E8P:
            values = lattice.decode(weight.codes).float() / 4
    assert weight.scales is not None
    columns = torch.arange(weight.inputs, device=values.device)
    group = columns // (weight.group_size or weight.inputs)
    zeros = weight.zeros if isinstance(weight.zeros, int) else weight.zeros[:, group]
    matrix = (values - zeros) * weight.scales.float()[:, group]
    if weight.global_scales is not None:
        matrix *= weight.global_scales
    matrix = hadamard.unrotate(matrix, weight.rotation)
    return matrix if weight.order is None else matrix[:, weight.order.argsort()]


class ReferenceLinear:
    def __init__(self, projection: Projection, device: torch.device) -> None:
        fields = vars(projection.weight).values()
        self._weight = Weight(*(v.to(device) if hasattr(v, "to") else v for v in fields))
        self._bias = None if projection.bias is None else projection.bias.to(device).float()
        self._norm = projection.norm
        self._activation = projection.activation if projection.gated else None
        self._gelu = projection.gelu
        self.outputs = projection.weight.outputs // (2 if projection.gated else 1)

    def __call__(self, x: Tensor) -> Tensor:
        matrix = dequantize(self._weight)

        def project(tile: Tensor) -> Tensor:
            y = (rms_norm(tile, self._norm) if self._norm else tile) @ matrix.T
            if self._bias is not None:
                y += self._bias
            if self._gelu:
                return y * 0.5 * (1 + torch.erf(y * 0.5**0.5))
            return gated_activation(y, self._activation) if self._activation else y

        return by_tiles(project, x)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        residual += self(x) * scale


def _by_expert(linears: list[ReferenceLinear], x: Tensor, experts: Tensor) -> Tensor:
    expert_of_pair = experts.flatten()
    x = x.repeat_interleave(len(expert_of_pair) // len(x), dim=0)
    y = torch.empty(len(x), linears[0].outputs, device=x.device)
    for expert in expert_of_pair.unique().tolist():
        pairs = expert_of_pair == expert
        y[pairs] = linears[expert](x[pairs])
    return y
