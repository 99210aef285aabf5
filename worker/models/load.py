"""From a model's folder to kernels, a matrix at a time, so that little memory is needed twice."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.weights import Weight
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.layers.rope import rotary_table
from batchmill.worker.loader.checkpoint import Checkpoint
from batchmill.worker.loader.matrix import Matrix
from batchmill.worker.loader.memory import check_fits, release_freed
from batchmill.worker.models.config import ModelConfig, read_config
from batchmill.worker.models.layers import LayerBuilder
from batchmill.worker.models.model import Model
from batchmill.worker.models.rank import ALONE, Rank, check_split

EMBEDDINGS = "model.embed_tokens"
HEAD = "lm_head"
RELEASES = 6  # of freed memory, during a load; after each, the next copies cost page faults


def load_model(
    folder: Path, backend: Backend, quantize: str | None = None, rank: Rank | None = None
) -> Model:
    """`quantize` is int8 or int4. With a `rank`, load that rank's share; it gathers nothing yet."""
    config = read_config(folder)
    rank = rank or ALONE
    check_split(config, rank.count)
    try:
        checkpoint = Checkpoint(folder, config, backend.device, quantize)
        if backend.device.type == "cpu":
            check_fits(checkpoint.layer_bytes() // rank.count)
        # The largest tensors go first, while there is the most room for their copies.
        embeddings, head = _ends(config, checkpoint, backend, "int8" if quantize else None)
        rotary = rotary_table(config.rope, config.head_dim, config.context_length)
        builder = LayerBuilder(config, checkpoint, backend, rank, rotary.to(backend.device))
        layers = []
        for index in range(config.layers):
            if index % -(-config.layers // RELEASES) == 0:
                release_freed()
            layers.append(builder.layer(index))
        release_freed()
    except OSError as error:
        raise ModelUnavailable(f"Cannot read the model's weights: {error}.") from error
    checkpoint.check_all_used()
    return Model(config, checkpoint.quantization, embeddings, layers, head)


def _ends(
    config: ModelConfig, checkpoint: Checkpoint, backend: Backend, head_scheme: str | None
) -> tuple[Tensor, Linear]:
    """The embedding table, as stored, and the head."""
    shape = config.vocab_size, config.width
    norm = checkpoint.norm("model.norm", config.width)
    norm = replace(norm, weight=norm.weight / config.logit_divisor)

    def head_of(matrix: Matrix) -> Linear:
        matrix = checkpoint.quantized(matrix, head_scheme)
        return make_linear(backend, [matrix], norm, float32_output=True)

    # Writers keep either name of a tied pair, or both.
    if config.tied_head and not (checkpoint.has(EMBEDDINGS) and checkpoint.has(HEAD)):
        table = checkpoint.tensors.read(f"{checkpoint.first_of(EMBEDDINGS, HEAD)}.weight", shape)
        return table, head_of(Matrix(Weight.dense(table)))
    head = head_of(checkpoint.stored(HEAD, shape))
    return checkpoint.tensors.read(f"{EMBEDDINGS}.weight", shape), head
