"""A mixture of experts. A rank holds a slice of every expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchmill.kernels.ops.linear import GroupedLinear, Linear, Projection, dequantize
from batchmill.kernels.ops.router import Router, RouterSpec
from batchmill.kernels.ops.rows import Norm, RowKernel
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.reader import dotted
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.block import BuildContext
from batchmill.worker.layers.linear import make_gated_experts, make_grouped, make_linear
from batchmill.worker.layers.mlp import Mlp, build_mlp, read_mlp, squared_relu
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class SharedExpert:
    mlp: Mlp
    gate: Linear  # gives (g, 0), whose softmax starts with sigmoid(g)
    softmax: Router

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        ranking, weights = self.softmax.route(self.gate(x))
        sigmoid = weights[:, :1].where(ranking[:, :1] == 0, weights[:, 1:])
        residual += self.mlp.down(self.mlp.up(x)) * (sigmoid * scale)


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: RowKernel
    gate: Linear
    gate_has_norm: bool
    router: Router
    routing_scale: float
    expert_scales: Tensor | None
    up: GroupedLinear  # with the activation after it
    down: GroupedLinear
    latent: tuple[Linear, Linear] | None
    shared: SharedExpert | None

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        normed = self.norm(x)
        experts, weights = self.router.route(self.gate(x if self.gate_has_norm else normed))
        if self.expert_scales is not None:
            weights *= self.expert_scales.index_select(0, experts.flatten()).view_as(weights)
        if self.latent:
            narrow, widen = self.latent
            inputs = narrow(normed)
            total = torch.zeros_like(inputs, dtype=torch.float32)
            self._add_routed(total, inputs, experts, weights, 1.0)
            widen.add_to(residual, total, scale)
        else:
            self._add_routed(residual, normed, experts, weights, scale)
        if self.shared:
            self.shared.add_to(residual, normed, scale)

    def _add_routed(
        self, total: Tensor, x: Tensor, experts: Tensor, weights: Tensor, scale: float
    ) -> None:
        outputs = self.down(self.up(x, experts), experts)
        self.router.add_to(total, outputs, weights, scale * self.routing_scale)


def build_experts(
    spec: blocks.Experts, layer: str, norm: Norm, context: BuildContext
) -> MixtureOfExperts:
    checkpoint, backend = context.checkpoint, context.backend
    parents = {dotted(layer, n, r): dotted(layer, n) for n in spec.names for r in spec.routers}
    router = checkpoint.first_of(*parents)
    prefix, gate = parents[router], checkpoint.stored(router, (spec.count, spec.hidden_size))
    ups, downs = [], []
    for up, down in _read_experts(spec, prefix, None if spec.latent else norm, context):
        ups.append(up)
        downs.append(down)
    down_kernel = make_grouped(backend, downs, spec.per_token)
    downs.clear()

    def by_expert(name: str | None) -> Tensor | None:
        return checkpoint.vector(f"{prefix}.{name}", spec.count) if name else None

    gate_norm = checkpoint.norm(spec.router_norm, prefix) if spec.router_norm else None
    routing = spec.count, spec.per_token, spec.renormalize, spec.expert.hidden_size
    return MixtureOfExperts(
        backend.make(norm),
        make_linear(backend, [gate], gate_norm, full_precision=True),
        gate_norm is not None,
        backend.make(RouterSpec(*routing, by_expert(spec.sigmoid_bias))),
        spec.routing_scale,
        by_expert(spec.expert_scales),
        _make_ups(spec, ups, context),
        down_kernel,
        _build_latent(spec, prefix, norm, context),
        _build_shared(spec.shared, prefix, context) if spec.shared else None,
    )


def _read_experts(
    spec: blocks.Experts, prefix: str, norm: Norm | None, context: BuildContext
) -> Iterator[tuple[list[Matrix], Matrix]]:
    checkpoint, expert = context.checkpoint, spec.expert
    stacks = (names for names in spec.stacked if checkpoint.has(f"{prefix}.{names[0]}"))
    if not (names := next(stacks, None)):
        for index in range(spec.count):
            yield read_mlp(expert, f"{prefix}.{expert.name}.{index}", norm, context)
        return
    for name in names if spec.transposed else ():
        checkpoint.transpose_stack(f"{prefix}.{name}")
    run = 1 if spec.interleaved else expert.intermediate_size
    inputs = blocks.fused(names[0], run, run) if expert.activation else names[:1]
    expert = replace(expert, projections=((*inputs, names[1]),))
    for index in range(spec.count):
        yield read_mlp(expert, prefix, norm, context, index, spec.count)


def _make_ups(
    spec: blocks.Experts, ups: list[list[Matrix]], context: BuildContext
) -> GroupedLinear:
    if spec.expert.activation:
        return make_gated_experts(context.backend, ups, spec.per_token, spec.expert.activation)
    kernel = make_grouped(context.backend, [up for (up,) in ups], spec.per_token)
    return lambda x, experts: squared_relu(kernel(x, experts))


def _build_latent(
    spec: blocks.Experts, prefix: str, norm: Norm, context: BuildContext
) -> tuple[Linear, Linear] | None:
    """Every rank has both projections whole, and widens its own part of the sum."""
    if spec.latent is None:
        return None
    shape = spec.expert.hidden_size, spec.hidden_size
    narrow = context.checkpoint.matrix(f"{prefix}.{spec.latent[0]}", shape, after=norm)
    widen = context.checkpoint.matrix(f"{prefix}.{spec.latent[1]}", shape[::-1])
    widen = replace(widen, bias=None) if context.rank.index else widen
    return make_linear(context.backend, [narrow]), make_linear(context.backend, [widen])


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
