"""Containers that show one tensor with an adapter's change to it.

A merged value must not depend on the slice that is read, or on the threads. So the terms of each
sum are rounded to a grid on which float64 adds them exactly, in whatever order BLAS chooses.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from batchmill.worker.checkpoint.containers import Container, Entry
from batchmill.worker.checkpoint.matrix import span

_TILE_VALUES = 1 << 18  # merged at a time, so that the float64 copies stay in the cache


class Factors(NamedTuple):
    """A matrix changes by `left @ right`."""

    left: Tensor  # [rows, r]
    right: Tensor  # [r, columns]


class LowRank:
    """A matrix, or each matrix of a stack, plus a product of factors.

    `factors` reads those of one matrix. DoRA's `magnitudes` then give each row its length.
    """

    def __init__(
        self,
        container: Container,
        name: str,
        dtype: torch.dtype,
        factors: Callable[[int], Factors],
        scaling: float,
        magnitudes: Tensor | None = None,
    ) -> None:
        self._container = container
        self._factors = factors
        self._scaling = scaling
        self._magnitudes = magnitudes
        self.entries = {name: Entry(dtype, container.entries[name].shape)}

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        dtype, (*_, height, width) = self.entries[name]
        needed = columns if self._magnitudes is None else range(width)
        kept = range(columns.start - needed.start, columns.stop - needed.start)
        merged = torch.empty(len(rows), len(columns), dtype=dtype)
        step = max(1, _TILE_VALUES // len(needed))
        for matrix in range(rows.start // height, rows[-1] // height + 1):
            left, right = self._factors(matrix)
            right = _on_grid(right[:, span(needed)], 0)
            top = matrix * height
            end = min(rows.stop, top + height)
            for first in range(max(rows.start, top), end, step):
                tile = range(first, min(first + step, end))
                values = _on_grid(left[first - top : tile.stop - top], 1) @ right
                values *= self._scaling
                values += self._container.read(name, tile, needed)
                if self._magnitudes is not None:
                    lengths = _on_grid(values, 1).square().sum(1).sqrt()
                    values *= (self._magnitudes[span(tile)] / lengths)[:, None]
                merged[first - rows.start : tile.stop - rows.start] = values[:, span(kept)].float()
        return merged


class ReplacedRows:
    """A table in which some rows have other values."""

    def __init__(
        self, container: Container, name: str, dtype: torch.dtype, rows: list[int], values: Tensor
    ) -> None:
        self._container = container
        self._rows = torch.tensor(rows)
        self._values = values.to(dtype)
        self.entries = {name: Entry(dtype, container.entries[name].shape)}

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        part = self._container.read(name, rows, columns).to(self._values.dtype)
        inside = (self._rows >= rows.start) & (self._rows < rows.stop)
        part[self._rows[inside] - rows.start] = self._values[inside, span(columns)]
        return part


class Held:
    """A small tensor that is in memory."""

    def __init__(self, name: str, values: Tensor) -> None:
        self.entries = {name: Entry(values.dtype, tuple(values.shape))}
        self._grid = values.reshape(self.entries[name].grid)

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        return self._grid[span(rows), span(columns)].clone()


def _on_grid(values: Tensor, axis: int) -> Tensor:
    """Round to so few bits that a sum of products along `axis` fits float64's 53: 23 at rank 64."""
    bits = (53 - (values.shape[axis] - 1).bit_length()) // 2
    values = values.double()
    _, exponents = torch.frexp(values.abs().amax(axis, keepdim=True))
    unit = ((exponents.long() + (1023 - bits)) << 52).view(torch.float64)  # exactly a power of 2
    return (values / unit).round_().mul_(unit)
