"""A mixture of experts. A rank holds a slice of every expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchmill.kernels.ops.linear import GroupedLinear, Linear, Projection, dequantize
from batchmill.kernels.ops.router import Router, RouterSpec
from batchmill.kernels.ops.rows import Norm, RowKernel
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.block import BuildContext
from batchmill.worker.layers.linear import make_gated_experts, make_grouped, make_linear
from batchmill.worker.layers.mlp import Mlp, build_mlp, read_mlp
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class SharedExpert:
    mlp: Mlp
    gate: Linear  # gives (g, 0), whose softmax starts with sigmoid(g)
    softmax: Router

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        ranking, weights = self.softmax.route(self.gate(x))
        sigmoid = weights[:, :1].where(ranking[:, :1] == 0, weights[:, 1:])
        residual += self.mlp.down(self.mlp.gate_up(x)) * (sigmoid * scale)


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: RowKernel
    gate: Linear
    router: Router
    gate_up: GroupedLinear
    down: GroupedLinear
    shared: SharedExpert | None

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        x = self.norm(x)
        experts, weights = self.router.route(self.gate(x))
        outputs = self.down(self.gate_up(x, experts), experts)
        self.router.add_to(residual, outputs, weights, scale)
        if self.shared:
            self.shared.add_to(residual, x, scale)


def build_experts(
    spec: blocks.Experts, layer: str, norm: Norm, context: BuildContext
) -> MixtureOfExperts:
    checkpoint, backend, hidden = context.checkpoint, context.backend, spec.expert.hidden_size
    parents = {
        f"{layer}.{n}.{router}": f"{layer}.{n}" for n in spec.names for router in spec.routers
    }
    router = checkpoint.first_of(*parents)
    prefix, gate = parents[router], checkpoint.stored(router, (spec.count, hidden))
    gate_ups, downs = [], []
    for index in range(spec.count):
        gate_up, down = _read_expert(spec, prefix, index, norm, context)
        gate_ups.append(gate_up)
        downs.append(down)
    down_kernel = make_grouped(backend, downs, spec.per_token)
    downs.clear()
    return MixtureOfExperts(
        backend.make(norm),
        make_linear(backend, [gate], full_precision=True),
        backend.make(RouterSpec(spec.count, spec.per_token, spec.renormalize, hidden)),
        make_gated_experts(backend, gate_ups, spec.per_token, spec.expert.activation),
        down_kernel,
        _build_shared(spec.shared, prefix, context) if spec.shared else None,
    )


def _read_expert(
    spec: blocks.Experts, prefix: str, index: int, norm: Norm, context: BuildContext
) -> tuple[list[Matrix], Matrix]:
    stacks = {f"{prefix}.{gate_up}": f"{prefix}.{down}" for gate_up, down in spec.stacked}
    if not (gate_up := next(filter(context.checkpoint.has, stacks), None)):
        return read_mlp(spec.expert, f"{prefix}.{spec.expert.name}.{index}", norm, context)

    # A stacked tensor holds each expert's rows after the last one's.
    read = context.checkpoint.matrix
    hidden, inner = spec.expert.hidden_size, spec.expert.intermediate_size
    shard, own_rows = context.rank.shard(inner), range(index * hidden, (index + 1) * hidden)
    last = read(stacks[gate_up], (spec.count * hidden, inner), own_rows, shard)

    def half(first: int) -> Matrix:
        run = range(first + shard.start, first + shard.stop)
        rows = run if last.scattered_inputs is None else first + last.scattered_inputs
        return read(gate_up, (spec.count * 2 * inner, hidden), rows, after=norm)

    return [half(2 * index * inner), half((2 * index + 1) * inner)], last


def _build_shared(spec: blocks.SharedExpert, prefix: str, context: BuildContext) -> SharedExpert:
    gate = context.checkpoint.stored(f"{prefix}.{spec.gate}", (1, spec.mlp.hidden_size))
    if gate.sides or gate.bias is not None:
        raise ModelError(f"{prefix}.{spec.gate} should be a plain row of weights.")
    row = dequantize(gate.weight)
    beside_zero = Weight.dense(torch.cat([row, torch.zeros_like(row)]))
    return SharedExpert(
        build_mlp(spec.mlp, prefix, None, context, float32_output=True),
        context.backend.make(Projection(beside_zero, full_precision=True)),
        context.backend.make(RouterSpec(2, 2, renormalize=False, width=None)),
    )
