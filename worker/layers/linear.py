"""From a checkpoint's matrices to kernels: one kernel where their formats allow, else several."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchmill.kernels.activations import SILU, Activation
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import GroupedLinear, GroupedProjection, Linear, Projection
from batchmill.kernels.ops.rows import GatedActivation, Norm, RowKernel
from batchmill.worker.checkpoint.matrix import Matrix, can_stack, stack, stack_biases
from batchmill.worker.errors import unsupported
from batchmill.worker.layers.hadamard import Rotated


def make_linear(
    backend: Backend,
    matrices: Sequence[Matrix],
    norm: Norm | None = None,
    *,
    gate: Activation | None = None,
    float32_output: bool = False,
    full_precision: bool = False,
) -> Linear:
    """The matrices share their input, and their outputs lie side by side. With `gate`, there are
    two, and the result is gate(first) * second."""
    if can_stack(matrices):
        matrix = stack(matrices)
        options = bool(gate), full_precision, float32_output, gate or SILU
        return backend.make(Projection(matrix.weight, matrix.bias, norm, *options))
    parts = [_part(backend, matrix) for matrix in matrices]
    return SeparateLinears(
        parts,
        backend.make(norm) if norm else None,
        backend.make(GatedActivation(_outputs(matrices[0]), gate)) if gate else None,
    )


def _outputs(matrix: Matrix) -> int:
    """A QuIP# layer's weight may have more, as padding."""
    return len(matrix.sides[1].factors) if matrix.sides else matrix.weight.outputs


def _part(backend: Backend, matrix: Matrix) -> Callable[[Tensor], Tensor]:
    if matrix.sides is None:
        return backend.make(Projection(matrix.weight, matrix.bias, float32_output=True))
    rotated, bias = Rotated(backend, [matrix]), matrix.bias
    return rotated if bias is None else lambda x: rotated(x) + bias


@dataclass(frozen=True)
class SeparateLinears:
    parts: Sequence[Callable[[Tensor], Tensor]]
    norm: RowKernel | None
    activation: RowKernel | None

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm(x) if self.norm else x
        y = torch.cat([part(x) for part in self.parts], dim=1)
        return self.activation(y) if self.activation else y

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        residual += self(x) * scale


@dataclass(frozen=True)
class OutputGate:
    """Gates a mixer's output by a projection of its input."""

    project: Linear
    activation: RowKernel

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        return self.activation(torch.cat([self.project(x), output], dim=1))


def make_gate(
    backend: Backend, matrix: Matrix, norm: Norm | None, activation: Activation
) -> OutputGate:
    merge = backend.make(GatedActivation(_outputs(matrix), activation))
    return OutputGate(make_linear(backend, [matrix], norm), merge)


def make_grouped(
    backend: Backend, experts: Sequence[Matrix], slots: int, gate: Activation | None = None
) -> GroupedLinear:
    ids_by_format = defaultdict(list)
    for index, expert in enumerate(experts):
        ids_by_format[expert.weight.format].append(index)
    if len(ids_by_format) > 1:
        kernels = []
        for ids in ids_by_format.values():
            places = torch.full((len(experts),), -1, dtype=torch.int32)
            places[ids] = torch.arange(len(ids), dtype=torch.int32)
            kernel = make_grouped(backend, [experts[index] for index in ids], slots, gate)
            kernels.append((kernel, places.to(backend.device)))
        return MixedFormats(kernels)
    biases = stack_biases(experts)
    if experts[0].sides:
        if biases is not None:
            raise unsupported("QuIP# on experts with biases")
        return Rotated(backend, experts)
    weights = [expert.weight for expert in experts]
    biases = None if biases is None else biases.view(len(experts), -1)
    return backend.make(GroupedProjection(weights, bool(gate), slots, gate or SILU, biases))


def make_gated_experts(
    backend: Backend, pairs: list[list[Matrix]], slots: int, activation: Activation
) -> GroupedLinear:
    """From each expert's gate and up matrices. Empties the list, to free them as it goes."""
    if all(map(can_stack, pairs)):
        stacked = [stack(pairs.pop(0)) for _ in range(len(pairs))]
        return make_grouped(backend, stacked, slots, activation)
    gate, up = (make_grouped(backend, half, slots) for half in zip(*pairs, strict=True))
    merge = backend.make(GatedActivation(_outputs(pairs[0][0]), activation))
    pairs.clear()

    def separately(x: Tensor, experts: Tensor) -> Tensor:
        return merge(torch.cat([gate(x, experts), up(x, experts)], dim=1))

    return separately


@dataclass(frozen=True)
class MixedFormats:
    """Experts that differ in format. Each format's kernel takes every pair, so that no shape
    depends on the routing, and each pair keeps the result of its own."""

    kernels: list[tuple[GroupedLinear, Tensor]]  # each with every expert's place in it, or -1

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        result = None
        for kernel, places in self.kernels:
            chosen = places[experts]
            y = kernel(x, chosen.clamp(min=0))
            result = y if result is None else y.where(chosen.view(-1, 1) >= 0, result)
        assert result is not None
        return result
