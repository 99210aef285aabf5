"""The MLP. A rank holds a slice of its intermediate size."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.layers.block import BuildContext
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.layers.reading import module_of, read_rows
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class Mlp:
    up: Callable[[Tensor], Tensor]  # with the norm before it and the activation after it
    down: Linear

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self.down.add_to(residual, self.up(x), scale)


def squared_relu(x: Tensor) -> Tensor:
    """In place."""
    return x.relu_().mul_(x)


def build_mlp(
    spec: blocks.Mlp,
    parent: str,
    norm: Norm | None,
    context: BuildContext,
    float32_output: bool = False,
) -> Mlp:
    inputs, output = read_mlp(spec, f"{parent}.{spec.name}", norm, context)
    up = make_linear(context.backend, inputs, norm, gate=spec.activation)
    down = make_linear(context.backend, [output], float32_output=float32_output)
    return Mlp(up if spec.activation else lambda x: squared_relu(up(x)), down)


def read_mlp(
    spec: blocks.Mlp,
    prefix: str,
    norm: Norm | None,
    context: BuildContext,
    index: int = 0,
    count: int = 1,
) -> tuple[list[Matrix], Matrix]:
    """This rank's gate and up matrices, and its down matrix.

    Each tensor stacks `count` MLPs, one's rows after another's, of which this is `index`.
    """
    checkpoint, hidden, inner = context.checkpoint, spec.hidden_size, spec.intermediate_size
    *inputs, down = (
        next((s for s in spellings if checkpoint.has(module_of(prefix, s))), spellings[0])
        for spellings in zip(*spec.projections, strict=True)
    )
    shard, own_rows = context.rank.shard(inner), range(index * hidden, (index + 1) * hidden)
    last = checkpoint.matrix(module_of(prefix, down), (count * hidden, inner), own_rows, shard)
    first, scattered = index * inner, last.scattered_inputs
    rows = (
        range(first + shard.start, first + shard.stop) if scattered is None else first + scattered
    )
    shape = count * inner, hidden
    return [read_rows(checkpoint, prefix, source, shape, rows, norm) for source in inputs], last
