"""What every trial has: two back ends, random inputs, and the comparison of their results.

Triton compiles a kernel anew for each type of input, each tile, and each size that is 1 or a
multiple of 16. So a trial has the model's own sizes, and tries every type and every row count that
the back end tells apart.

Large inputs repeat a small random sample. The reference then has little to do, every output of the
kernel is still compared, and the repeats must have equal bits. The periods are primes, which no
tile size divides.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchmill.kernels.activations import Activation
from batchmill.kernels.check.comparison import Comparison
from batchmill.kernels.interface import Backend, KernelSpec
from batchmill.kernels.ops.rows import Norm

SAMPLE_ROWS = 13
EXAMPLE_WIDTH = 256

# In the units of `comparison.distance`, where a kernel that returns zeros scores 1.
_FLOAT32_TOLERANCE = 0.0002
_HALF_TOLERANCE = 0.025
_INT8_TOLERANCE = 0.06


class Trial:
    def __init__(self, backend: Backend, reference: Backend) -> None:
        self.backend = backend
        self.reference = reference
        self.generator = torch.Generator().manual_seed(0)
        self.comparison = Comparison()
        self.tolerance = _FLOAT32_TOLERANCE

    def allow_rounding(self, to_int8: bool = False) -> None:
        """For a kernel that may round its inputs to the back end's dtype, or even to int8."""
        if self.backend.dtype != torch.float32:
            self.tolerance = _INT8_TOLERANCE if to_int8 else _HALF_TOLERANCE

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.backend.device)

    def activations(self, *shape: int) -> list[Tensor]:
        """A sample in each type that another kernel may pass on."""
        return [self.normal(*shape).to(dtype) for dtype in self.backend.activation_dtypes]

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width) / 4, 1e-5)

    def row_patterns(self) -> list[Tensor]:
        """For each row count to try, the sample's row that each row repeats."""
        return [self.repeats(rows, SAMPLE_ROWS) for rows in self.backend.branch_rows]

    def repeats(self, count: int, period: int) -> Tensor:
        return (torch.arange(count) % period).to(self.backend.device)


def within_reach(activation: Activation) -> Activation:
    """The activation with a limit that random inputs exceed, if it has one."""
    return activation if math.isinf(activation.limit) else activation._replace(limit=2.0)


Spec = TypeVar("Spec", bound=KernelSpec[Any])
Check = Callable[[Spec, Trial], None]

TRIALS: dict[type, Check[Any]] = {}
EXAMPLES: list[Callable[[], Iterable[KernelSpec[Any]]]] = []


def trial_of(
    kind: type[Spec], examples: Callable[[], Iterable[Spec]]
) -> Callable[[Check[Spec]], None]:
    """Register an operation's trial, and the specs on which `batchmill doctor` runs it."""
    EXAMPLES.append(examples)
    return lambda run: TRIALS.update({kind: run})
