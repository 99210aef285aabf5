"""QuIP# layers: rotate the input, multiply by the lattice codes, and rotate the output.

    y = after.factors * (T_after · W · T_beforeᵀ · (before.factors * x)),  T = R ⊗ H

A large rotation is two small matrix products, since R ⊗ H = (R ⊗ H_outer) ⊗ H_inner.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix, Side

LARGEST_WHOLE = 512  # up to this size, one product is quicker than two


def hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    scaled: Tensor = matrix * size**-0.5
    return scaled


class Product:
    """One matrix for every row, or one for each row's expert. The result is float32."""

    def __init__(self, backend: Backend, weights: Sequence[Weight], exact: bool) -> None:
        self._grouped = (
            backend.make(GroupedProjection(weights, False, slots=1)) if weights[1:] else None
        )
        if self._grouped is None:
            projection = Projection(weights[0], full_precision=exact, float32_output=True)
            self._single = backend.make(projection)

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """`experts` is [P], where each stands for an equal run of x's rows."""
        if self._grouped is None or experts is None:
            return self._single(x)
        expert_of_row = experts[:, None].expand(-1, len(x) // len(experts)).reshape(-1, 1)
        return self._grouped(x, expert_of_row.contiguous()).float()


class Rotation:
    def __init__(self, backend: Backend, sides: Sequence[Side], transposed: bool) -> None:
        self._size = sides[0].size
        walsh_size = self._size // len(sides[0].rotation)
        near_square_root = 1 << self._size.bit_length() // 2
        self._inner_size = 1 if self._size <= LARGEST_WHOLE else min(walsh_size, near_square_root)
        self._inner = None
        if self._inner_size > 1:
            self._inner = Product(backend, [Weight.dense(hadamard(self._inner_size))], exact=True)
        walsh = hadamard(walsh_size // self._inner_size)
        outer = [torch.kron(side.rotation.cpu(), walsh) for side in sides]
        weights = [Weight.dense((m.T if transposed else m).contiguous()) for m in outer]
        self._outer = Product(backend, weights, exact=True)

    def __call__(self, x: Tensor, experts: Tensor | None) -> Tensor:
        rows = len(x)
        x = torch.nn.functional.pad(x, (0, self._size - x.shape[1]))
        if self._inner:
            x = self._inner(x.view(-1, self._inner_size))
        across = x.view(rows, -1, self._inner_size).transpose(1, 2).contiguous()
        y = self._outer(across.flatten(0, 1), experts).view(across.shape)
        return y.transpose(1, 2).contiguous().view(rows, self._size)


class Rotated:
    """A QuIP# layer, or the same layer of each of several experts."""

    def __init__(self, backend: Backend, matrices: Sequence[Matrix]) -> None:
        before, after = zip(*(matrix.sides for matrix in matrices if matrix.sides), strict=True)
        self._input_factors = torch.stack([side.factors.to(backend.device) for side in before])
        self._output_factors = torch.stack([side.factors.to(backend.device) for side in after])
        self._rotate_input = Rotation(backend, before, transposed=True)
        self._rotate_output = Rotation(backend, after, transposed=False)
        self._multiply = Product(backend, [matrix.weight for matrix in matrices], exact=False)

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """As `Linear`, or with `experts` as `GroupedLinear`."""
        before, after = self._input_factors, self._output_factors
        if experts is not None:
            experts = experts.flatten()
            x = x[:, None].expand(-1, len(experts) // len(x), -1).flatten(0, 1)
            before, after = before.index_select(0, experts), after.index_select(0, experts)
        x = self._rotate_input(x * before, experts)
        y = self._rotate_output(self._multiply(x, experts), experts)
        return y[:, : after.shape[1]] * after
