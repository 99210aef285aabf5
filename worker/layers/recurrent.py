"""Blocks with recurrent state. A rank holds some of the heads or channels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchmill.kernels.activations import SILU
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.recurrent import Convolution, Recurrence, RecurrentKernel
from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix, span
from batchmill.worker.layers.block import BuildContext, Caches, ForwardBatch, State, StateKind
from batchmill.worker.layers.linear import OutputGate, make_gate, make_linear
from batchmill.worker.layers.norms import GroupNorm, make_group_norm
from batchmill.worker.layers.parallel import Branch
from batchmill.worker.layers.reading import read_rows
from batchmill.worker.models import blocks


class Stateful:
    """A recurrent kernel, with the state that it keeps."""

    def __init__(self, kernel: RecurrentKernel) -> None:
        self._kernel = kernel
        self.state = State(StateKind.RECURRENT, kernel.new_cache)

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor:
        return self._kernel(x, batch.recurrent, caches[self.state])


@dataclass(frozen=True)
class LinearAttention:
    qkv: Linear
    steps: Linear  # the inputs of the decay, and of the delta rule's beta
    convolve: Stateful
    recur: Stateful
    norm: GroupNorm
    gate: OutputGate
    gates_first: bool  # Mamba2 gates before its norm, and the delta rule after it

    @property
    def states(self) -> tuple[State, ...]:
        return self.convolve.state, self.recur.state

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor:
        qkv = self.convolve(self.qkv(x), batch, caches)
        y = self.recur(torch.cat([qkv, self.steps(x)], dim=1), batch, caches)
        return self.norm(self.gate(x, y)) if self.gates_first else self.gate(x, self.norm(y))


@dataclass(frozen=True)
class ShortConvolution:
    project: Linear
    convolve: Stateful

    @property
    def states(self) -> tuple[State, ...]:
        return (self.convolve.state,)

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor:
        before, after, values = self.project(x).chunk(3, dim=1)
        return after * self.convolve(before * values, batch, caches)


def build_linear_attention(
    spec: blocks.LinearAttention, layer: str, norm: Norm | None, context: BuildContext
) -> tuple[LinearAttention, Branch]:
    checkpoint, backend, rank = context.checkpoint, context.backend, context.rank
    prefix, is_mamba = f"{layer}.{spec.name}", spec.beta is None
    keys, values = (spec.key_heads, spec.key_dim), (spec.value_heads, spec.value_dim)
    key_width, width = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim

    def projection(source: blocks.Source, heads: tuple[int, int], exact: bool = False) -> Matrix:
        shape = heads[0] * heads[1], spec.hidden_size
        return read_rows(checkpoint, prefix, source, shape, rank.shard(*heads), norm, exact)

    # An error in a decay compounds from token to token, so these few rows are never rounded.
    steps = [projection(s, (spec.value_heads, 1), exact=True) for s in (spec.step, spec.beta) if s]
    starts = (width + key_width, width, 0) if is_mamba else (0, key_width, 2 * key_width)
    runs = zip(starts, (rank.shard(*heads) for heads in (keys, keys, values)), strict=True)
    channels = [start + channel for start, run in runs for channel in run]
    shape = 2 * key_width + width, spec.taps
    norm_name = f"{prefix}.norm.weight"
    if is_mamba:
        weight, groups = checkpoint.vector(norm_name, width), spec.key_heads
    else:
        groups = spec.value_heads
        weight = checkpoint.vector(norm_name, spec.value_dim).repeat(groups)
    mixer = LinearAttention(
        make_linear(backend, list(map(projection, spec.projections, (keys, keys, values))), norm),
        make_linear(backend, steps, norm, full_precision=True),
        _convolution(f"{prefix}.conv1d", shape, channels, context, silu=True),
        Stateful(backend.make(_recurrence(spec, prefix, context))),
        make_group_norm(context, Norm(weight, spec.eps), spec.value_heads, groups),
        make_gate(backend, projection(spec.gate, values), norm, SILU),
        gates_first=is_mamba,
    )
    return mixer, _output(prefix, (spec.hidden_size, width), rank.shard(*values), context)


def build_short_convolution(
    spec: blocks.ShortConvolution, layer: str, norm: Norm | None, context: BuildContext
) -> tuple[ShortConvolution, Branch]:
    prefix, width = f"{layer}.{spec.name}", spec.hidden_size
    channels = context.rank.shard(width)
    thirds = [
        read_rows(context.checkpoint, prefix, source, (width, width), channels, norm)
        for source in blocks.fused("in_proj", width, width, width)
    ]
    mixer = ShortConvolution(
        make_linear(context.backend, thirds, norm, float32_output=True),
        _convolution(f"{prefix}.conv", (width, spec.taps), [*channels], context, silu=False),
    )
    return mixer, _output(prefix, (width, width), channels, context)


def _convolution(
    module: str, shape: tuple[int, int], channels: list[int], context: BuildContext, silu: bool
) -> Stateful:
    checkpoint = context.checkpoint
    weight = checkpoint.table(f"{module}.weight", shape)[channels].T.float().contiguous()
    bias = torch.zeros_like(weight[0])
    if checkpoint.has_tensor(f"{module}.bias"):
        bias = checkpoint.vector(f"{module}.bias", shape[0])[channels]
    return Stateful(context.backend.make(Convolution(weight, bias, silu)))


def _recurrence(spec: blocks.LinearAttention, prefix: str, context: BuildContext) -> Recurrence:
    heads = context.rank.shard(spec.value_heads)

    def by_head(name: str) -> Tensor:
        return context.checkpoint.vector(f"{prefix}.{name}", spec.value_heads)[span(heads)]

    return Recurrence(
        len(context.rank.shard(spec.key_heads)),
        len(heads),
        spec.key_dim,
        spec.value_dim,
        by_head("A_log").double().exp().float(),
        by_head("dt_bias"),
        by_head("D") if spec.beta is None else None,
        spec.step_limits,
    )


def _output(prefix: str, shape: tuple[int, int], columns: range, context: BuildContext) -> Branch:
    matrix = context.checkpoint.matrix(f"{prefix}.out_proj", shape, columns=columns)
    return context.rank.summed(make_linear(context.backend, [matrix]), matrix.scattered_inputs)
