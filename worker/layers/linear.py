"""From a checkpoint's matrices to kernels: one kernel where their formats allow, else several."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import GroupedLinear, GroupedProjection, Linear, Projection
from batchmill.kernels.ops.rows import GatedActivation, Norm, RowKernel
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.hadamard import Rotated
from batchmill.worker.loader.matrix import Matrix, can_stack, stack


def make_linear(
    backend: Backend,
    matrices: Sequence[Matrix],
    norm: Norm | None = None,
    *,
    gated: bool = False,
    float32_output: bool = False,
    full_precision: bool = False,
) -> Linear:
    """The matrices share their input, and their outputs lie side by side."""
    if can_stack(matrices):
        matrix = stack(matrices)
        projection = Projection(matrix.weight, matrix.bias, norm, gated)
        return backend.make(
            replace(projection, float32_output=float32_output, full_precision=full_precision)
        )
    parts = [_part(backend, matrix) for matrix in matrices]
    return SeparateLinears(
        parts,
        backend.make(norm) if norm else None,
        backend.make(GatedActivation(_outputs(matrices[0]))) if gated else None,
    )


def _outputs(matrix: Matrix) -> int:
    """A QuIP# layer's weight may have more, as padding."""
    return len(matrix.sides[1].factors) if matrix.sides else matrix.weight.outputs


def _part(backend: Backend, matrix: Matrix) -> Callable[[Tensor], Tensor]:
    if matrix.sides is None:
        return backend.make(Projection(matrix.weight, matrix.bias, float32_output=True))
    rotated, bias = Rotated(backend, [matrix]), matrix.bias
    return rotated if bias is None else lambda x: rotated(x) + bias


class SeparateLinears:
    def __init__(
        self,
        parts: Sequence[Callable[[Tensor], Tensor]],
        norm: RowKernel | None,
        activation: RowKernel | None,
    ) -> None:
        self._parts = parts
        self._norm = norm
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        x = self._norm(x) if self._norm else x
        y = torch.cat([part(x) for part in self._parts], dim=1)
        return self._activation(y) if self._activation else y

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        residual += self(x) * scale


def make_grouped(
    backend: Backend, experts: Sequence[Matrix], slots: int, gated: bool = False
) -> GroupedLinear:
    if any(expert.bias is not None for expert in experts):
        raise ModelError("Experts with biases are not supported.")
    ids_by_format = defaultdict(list)
    for index, expert in enumerate(experts):
        ids_by_format[expert.weight.format].append(index)
    if len(ids_by_format) > 1:
        return MixedFormats(backend, experts, list(ids_by_format.values()), slots, gated)
    if experts[0].sides:
        return Rotated(backend, experts)
    return backend.make(GroupedProjection([expert.weight for expert in experts], gated, slots))


def make_gated_experts(backend: Backend, pairs: list[list[Matrix]], slots: int) -> GroupedLinear:
    """From each expert's gate and up matrices. Empties the list, to free them as it goes."""
    if all(map(can_stack, pairs)):
        stacked = [stack(pairs.pop(0)) for _ in range(len(pairs))]
        return make_grouped(backend, stacked, slots, gated=True)
    gate, up = (make_grouped(backend, half, slots) for half in zip(*pairs, strict=True))
    activation = backend.make(GatedActivation(_outputs(pairs[0][0])))
    pairs.clear()

    def separately(x: Tensor, experts: Tensor) -> Tensor:
        return activation(torch.cat([gate(x, experts), up(x, experts)], dim=1))

    return separately


class MixedFormats:
    """Experts that differ in format. Each format's kernel takes every pair, so that no shape
    depends on the routing, and each pair keeps the result of its own."""

    def __init__(
        self,
        backend: Backend,
        experts: Sequence[Matrix],
        groups: list[list[int]],
        slots: int,
        gated: bool,
    ) -> None:
        self._kernels = []
        for ids in groups:
            places = torch.full((len(experts),), -1, dtype=torch.int32)
            places[ids] = torch.arange(len(ids), dtype=torch.int32)
            kernel = make_grouped(backend, [experts[index] for index in ids], slots, gated)
            self._kernels.append((kernel, places.to(backend.device)))

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        result = None
        for kernel, places in self._kernels:
            chosen = places[experts]
            y = kernel(x, chosen.clamp(min=0))
            result = y if result is None else y.where(chosen.view(-1, 1) >= 0, result)
        assert result is not None
        return result
