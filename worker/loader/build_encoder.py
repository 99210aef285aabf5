"""From an encoder's description to its layers."""

from pathlib import Path

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool
from batchmill.kernels.ops.linear import Projection
from batchmill.kernels.ops.rows import LayerNorm, RowKernel
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.errors import unsupported
from batchmill.worker.layers.encoder import EncoderLayer, EncoderModel
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.loader.heads import Head, dense_layers, head_layer
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.encoders import Encoder


def build_encoder(
    folder: Path, config: ModelConfig, checkpoint: Checkpoint, backend: Backend
) -> EncoderModel:
    encoder, pooling = config.network, config.pooling
    assert isinstance(encoder, Encoder) and pooling is not None
    hidden, inner = encoder.hidden_size, encoder.intermediate_size
    attend = backend.make(EncoderAttention(encoder.heads, hidden // encoder.heads))

    def table(kind: str, rows: int) -> Tensor:
        return checkpoint.table(f"embeddings.{kind}_embeddings.weight", (rows, hidden))

    def norm(module: str) -> RowKernel:
        names = f"{module}.LayerNorm.weight", f"{module}.LayerNorm.bias"
        weight, bias = (checkpoint.vector(name, hidden) for name in names)
        return backend.make(LayerNorm(weight, bias, encoder.eps))

    def layer(name: str) -> EncoderLayer:
        parts = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
        up = checkpoint.matrix(f"{name}.intermediate.dense", (inner, hidden))
        if up.sides:
            raise unsupported("QuIP# on an encoder")
        output = checkpoint.matrix(f"{name}.attention.output.dense", (hidden, hidden))
        return EncoderLayer(
            make_linear(backend, [checkpoint.matrix(part, (hidden, hidden)) for part in parts]),
            attend,
            make_linear(backend, [output]),
            norm(f"{name}.attention.output"),
            backend.make(Projection(up.weight, up.bias, gelu=True)),
            make_linear(backend, [checkpoint.matrix(f"{name}.output.dense", (hidden, inner))]),
            norm(f"{name}.output"),
        )

    head: Head = []
    if pooling.task == "score":
        head += head_layer(checkpoint.stored(encoder.head[0], (hidden, hidden)), backend, True)
        head += head_layer(checkpoint.stored(encoder.head[1], (1, hidden)), backend, False)
    head += dense_layers(folder, config, backend)

    types, positions = (
        table("token_type", encoder.token_types),
        table("position", encoder.positions),
    )
    return EncoderModel(
        encoder,
        checkpoint.quantization,
        table("word", encoder.vocab_size),
        (types[:2, None].float() + positions.float()).flatten(0, 1),
        norm("embeddings"),
        [layer(name) for name in encoder.layers],
        pooling.mode,
        backend.make(MeanPool(hidden)) if pooling.mode == "mean" else None,
        head,
    )
