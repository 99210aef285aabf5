"""Self-attention over the paged KV cache. A rank holds some of the heads."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.activations import SIGMOID
from batchmill.kernels.ops.attention import Attention, AttentionSpec
from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix, span
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.block import BuildContext, Caches, ForwardBatch, State, StateKind
from batchmill.worker.layers.linear import OutputGate, make_gate, make_linear
from batchmill.worker.layers.norms import GroupNorm, make_group_norm
from batchmill.worker.layers.parallel import Branch
from batchmill.worker.layers.reading import module_of, read_rows
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class SelfAttention:
    qkv: Callable[[Tensor], Tensor]  # with the norm before it
    query_growth: "QueryGrowth | None"
    attend: Attention
    gate: OutputGate | None
    states: tuple[State]

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor:
        qkv, (state,) = self.qkv(x), self.states
        if self.query_growth:
            self.query_growth.apply(qkv, batch.positions)
        y = self.attend(qkv, batch.windowed if state.window else batch, caches[state])
        return self.gate(x, y) if self.gate else y


@dataclass(frozen=True)
class QueryGrowth:
    factors: Tensor  # [periods, 1]
    period: int
    width: int  # of the queries

    def apply(self, qkv: Tensor, positions: Tensor) -> None:
        qkv[:, : self.width] *= self.factors.index_select(0, positions.clamp(min=0) // self.period)


@dataclass(frozen=True)
class NormedAcrossHeads:
    qkv: Callable[[Tensor], Tensor]
    query_norm: GroupNorm
    key_norm: GroupNorm

    def __call__(self, x: Tensor) -> Tensor:
        queries, keys = len(self.query_norm.weight), len(self.key_norm.weight)
        q, k, v = self.qkv(x).split([queries, keys, keys], dim=1)
        return torch.cat([self.query_norm(q), self.key_norm(k), v], dim=1)


def build_attention(
    spec: blocks.Attention, layer: str, norm: Norm | None, context: BuildContext
) -> tuple[SelfAttention, Branch]:
    """The token mixer, and the output projection that follows it."""
    checkpoint, backend, rank = context.checkpoint, context.backend, context.rank
    prefix, head_dim = f"{layer}.{spec.name}", spec.head_dim

    def projection(source: blocks.Source, heads: int) -> Matrix:
        shape = heads * head_dim, spec.hidden_size
        return read_rows(checkpoint, prefix, source, shape, rank.shard(heads, head_dim), norm)

    sources = spec.projections[:1] if spec.kv_layer else spec.projections
    for bias in (f"{module_of(prefix, source)}.bias" for source in sources):
        if spec.qkv_bias and not checkpoint.has_tensor(bias):
            raise ModelError(f"The checkpoint has no tensor {bias}.")
    heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
    qkv: Callable[[Tensor], Tensor]
    qkv = make_linear(backend, list(map(projection, sources, heads)), norm)
    if spec.qk_norms and spec.norms_span_heads:
        whole = (checkpoint.norm(each, prefix) for each in spec.qk_norms)
        norms = map(make_group_norm, [context] * 2, whole, heads)
        qkv = NormedAcrossHeads(qkv, *norms)
    gate = None
    if spec.gate:
        gate = make_gate(backend, projection(spec.gate, spec.num_heads), norm, SIGMOID)

    kernel = _kernel(spec, prefix, context)
    attend = backend.make(kernel)
    kind = StateKind.WINDOW if kernel.window else StateKind.FULL
    own = State(kind, attend.new_cache, kernel.window or 0)
    state = context.kv_states.setdefault(spec.kv_layer or layer, own)
    mixer = SelfAttention(qkv, _query_growth(spec, context), attend, gate, (state,))

    shape, columns = (spec.hidden_size, spec.num_heads * head_dim), rank.shard(heads[0], head_dim)
    matrix = checkpoint.matrix(f"{prefix}.{spec.output}", shape, columns=columns)
    return mixer, rank.summed(make_linear(backend, [matrix]), matrix.scattered_inputs)


def _kernel(spec: blocks.Attention, prefix: str, context: BuildContext) -> AttentionSpec:
    checkpoint, heads = context.checkpoint, context.rank.shard(spec.num_heads)
    query_norm, key_norm = None, None
    if spec.qk_norms and not spec.norms_span_heads:
        query_norm, key_norm = spec.qk_norms
    value_norm = spec.value_norm
    if spec.kv_layer:
        key_norm = value_norm = None
        for unused in ("k_proj", "v_proj", "k_norm"):
            checkpoint.skip(f"{prefix}.{unused}")
    sinks = None
    if spec.sinks:
        sinks = checkpoint.vector(f"{prefix}.{spec.sinks}", spec.num_heads)[span(heads)]
    return AttentionSpec(
        len(heads),
        len(context.rank.shard(spec.num_kv_heads)),
        spec.head_dim,
        spec.scale,
        context.rotary_table(spec.rope, spec.head_dim) if spec.rope else None,
        spec.window if spec.window and spec.window < context.context_length else None,
        checkpoint.norm(query_norm, prefix) if query_norm else None,
        checkpoint.norm(key_norm, prefix) if key_norm else None,
        checkpoint.norm(value_norm, prefix) if value_norm else None,
        spec.rope.rotary_dim(spec.head_dim) if spec.rope else None,
        sinks,
        reads_only=spec.kv_layer is not None,
        int8_cache=context.int8_cache,
    )


def _query_growth(spec: blocks.Attention, context: BuildContext) -> QueryGrowth | None:
    if spec.query_growth is None:
        return None
    beta, period = spec.query_growth
    factors = 1 + beta * np.log1p(np.arange(-(-context.context_length // period)))
    table = torch.from_numpy(factors[:, None]).to(context.backend.device, torch.float32)
    return QueryGrowth(table, period, len(context.rank.shard(spec.num_heads, spec.head_dim)))
