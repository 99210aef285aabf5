"""A loaded encoder and its forward pass, from packed tokens to a row for each sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from batchmill.kernels.ops.encoder import PackedSequences, SequenceKernel
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import RowKernel
from batchmill.worker.models.encoders import Encoder
from batchmill.worker.models.pooling import Mode


class EncoderBatch(NamedTuple):
    tokens: Tensor
    places: Tensor  # each token's type * the model's positions + its position
    sequences: PackedSequences


class EncoderLayer(NamedTuple):
    qkv: Linear
    attend: SequenceKernel
    output: Linear
    attention_norm: RowKernel
    up: Linear  # with its GELU
    down: Linear
    mlp_norm: RowKernel


@dataclass(frozen=True)
class EncoderModel:
    encoder: Encoder
    quantization: str | None
    token_table: Tensor
    place_table: Tensor  # the sum of a token type's embedding and a position's
    embedding_norm: RowKernel
    layers: list[EncoderLayer]
    mode: Mode
    mean: SequenceKernel | None
    head: list[Callable[[Tensor], Tensor]]

    def forward(self, batch: EncoderBatch) -> Tensor:
        """float32 [sequences, width]: vectors that are not yet normalized, or logits."""
        x = self.token_table.index_select(0, batch.tokens).float()
        x = self.embedding_norm(x.add_(self.place_table.index_select(0, batch.places)))
        for layer in self.layers:
            mixed = layer.attend(layer.qkv(x), batch.sequences)
            if layer is self.layers[-1] and not self.mean:  # no other row is needed any more
                starts = batch.sequences.starts
                kept = starts[:-1] if self.mode == "cls" else starts[1:] - 1
                x, mixed = x.index_select(0, kept), mixed.index_select(0, kept)
            layer.output.add_to(x, mixed)
            x = layer.attention_norm(x)
            layer.down.add_to(x, layer.up(x))
            x = layer.mlp_norm(x)
        if self.mean:
            x = self.mean(x, batch.sequences)
        for step in self.head:
            x = step(x)
        return x
