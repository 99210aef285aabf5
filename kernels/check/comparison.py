"""Holds a kernel's results against the reference's, and against each other."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 256  # so that comparing logits takes less memory than computing them


class Run(NamedTuple):
    """What one call of a kernel returned. The inputs of all runs are rows of one small sample."""

    sources: Tensor  # for each row of the results, its row of the sample
    results: Sequence[Tensor]


class Comparison:
    def __init__(self) -> None:
        self.error = 0.0  # the largest `distance` so far
        self.same_bits = True  # so far, wherever a row of a sample was repeated

    def add(self, runs: Iterable[Run], reference: Callable[[], Sequence[Tensor]]) -> None:
        """`reference` computes each result for the whole sample."""
        expected = reference()
        seen: list[dict[int, Tensor]] = [{} for _ in expected]
        for sources, results in runs:
            for got, wanted, earlier in zip(results, expected, seen, strict=True):
                if got.shape != (len(sources), *wanted.shape[1:]):
                    self.error = math.inf
                    return
                parts = -(-len(sources) // _ROWS_AT_ONCE)
                pieces = zip(sources.tensor_split(parts), got.tensor_split(parts), strict=True)
                for rows, part in pieces:
                    self.error = max(self.error, distance(part, wanted[rows]))
                    self.same_bits &= _same_bits(earlier, rows.tolist(), part)


def _same_bits(seen: dict[int, Tensor], sources: list[int], results: Tensor) -> bool:
    """`seen` keeps the bits of the first result for each row of a sample."""
    bits = results.reshape(len(sources), -1).contiguous().view(torch.uint8)
    for row, source in enumerate(sources):
        if source not in seen:
            seen[source] = bits[row].clone()
    return bits.equal(torch.stack([seen[source] for source in sources]))


def distance(got: Tensor, expected: Tensor) -> float:
    """The largest error over the largest value, or the same for their norms, if that is more.

    Integers must be equal.
    """
    if not expected.is_floating_point():
        return 0.0 if got.equal(expected) else math.inf
    if not got.isfinite().all():
        return math.inf
    errors, sizes = (got.float() - expected).abs(), expected.abs().clamp(min=1e-6)
    return max(float(errors.max() / sizes.max()), float(errors.norm() / sizes.norm()))
