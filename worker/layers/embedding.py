"""The embeddings of tokens: the model's own, and Gemma 4's for each layer. Every rank has them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import RowKernel
from batchmill.worker.layers.block import BuildContext, Caches, ForwardBatch, State
from batchmill.worker.layers.linear import OutputGate, make_gate, make_linear
from batchmill.worker.layers.parallel import Branch
from batchmill.worker.layers.reading import read_rows
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class Embedding:
    table: Tensor
    scale: float = 1.0
    norm: RowKernel | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        """float32 [T, width], in memory of its own."""
        rows = self.table.index_select(0, tokens).float()
        if self.scale != 1:
            rows *= self.scale
        return self.norm(rows) if self.norm else rows


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A token's own row for this layer, plus a projection of its first embedding."""

    own: Embedding
    first: Callable[[Tensor], Tensor]
    project: Linear
    scale: float
    norm: RowKernel
    gate: OutputGate
    states: tuple[State, ...] = ()

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor:
        projected = self.norm(self.project(self.first(batch.tokens)) * self.scale)
        return self.gate(x, (projected + self.own(batch.tokens)) * 0.5**0.5)


def build_per_layer_embedding(
    spec: blocks.PerLayerEmbedding, layer: str, context: BuildContext
) -> tuple[PerLayerEmbedding, Branch]:
    checkpoint, backend = context.checkpoint, context.backend
    (tokens, width), hidden = spec.table_shape, spec.hidden_size
    table = checkpoint.table("model.embed_tokens_per_layer.weight", (tokens, spec.layers * width))
    source = blocks.fused("per_layer_model_projection", *[width] * spec.layers)[spec.layer]
    projection = read_rows(checkpoint, "model", source, (width, hidden), range(width))
    norm = checkpoint.norm(blocks.RmsNorm("model.per_layer_projection_norm", width, spec.eps))
    gate = checkpoint.matrix(f"{layer}.per_layer_input_gate", (width, hidden))
    mixer = PerLayerEmbedding(
        Embedding(table.narrow(1, spec.layer * width, width), width**0.5),
        context.embed,
        make_linear(backend, [projection], float32_output=True),
        hidden**-0.5,
        backend.make(norm),
        make_gate(backend, gate, None, spec.activation),
    )
    output = checkpoint.matrix(f"{layer}.per_layer_projection", (hidden, width))
    return mixer, make_linear(backend, [output])
