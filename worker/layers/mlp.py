"""The gated MLP. A rank holds a slice of its intermediate size."""

from dataclasses import dataclass

from torch import Tensor

from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.layers.block import BuildContext
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear  # with the norm before it and the activation after it
    down: Linear

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self.down.add_to(residual, self.gate_up(x), scale)


def build_mlp(
    spec: blocks.Mlp,
    parent: str,
    norm: Norm | None,
    context: BuildContext,
    float32_output: bool = False,
) -> Mlp:
    gate_up, down = read_mlp(spec, f"{parent}.{spec.name}", norm, context)
    return Mlp(
        make_linear(context.backend, gate_up, norm, gate=spec.activation),
        make_linear(context.backend, [down], float32_output=float32_output),
    )


def read_mlp(
    spec: blocks.Mlp, prefix: str, norm: Norm | None, context: BuildContext
) -> tuple[list[Matrix], Matrix]:
    """This rank's gate and up matrices, and its down matrix."""
    checkpoint, hidden, inner = context.checkpoint, spec.hidden_size, spec.intermediate_size
    gate, up, down = (
        checkpoint.first_of(*(f"{prefix}.{name}" for name in spellings))
        for spellings in zip(*spec.projections, strict=True)
    )
    shard = context.rank.shard(inner)
    last = checkpoint.matrix(down, (hidden, inner), columns=shard)
    rows = shard if last.scattered_inputs is None else last.scattered_inputs
    return [checkpoint.matrix(name, (inner, hidden), rows, after=norm) for name in (gate, up)], last
