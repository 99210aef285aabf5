"""From a model's folder to kernels, a matrix at a time, so that little memory is needed twice."""

import ctypes
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from batchmill.kernels.host import free_memory
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.layers.attention import build_attention
from batchmill.worker.layers.block import Block, BuildContext
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.layers.mlp import build_mlp
from batchmill.worker.layers.model import Model
from batchmill.worker.layers.moe import build_experts
from batchmill.worker.layers.parallel import SINGLE_RANK, Rank
from batchmill.worker.layers.rope import rotary_table
from batchmill.worker.models.blocks import Attention, Decoder, Experts, Mlp, Residual
from batchmill.worker.models.config import check_split, read_config

RELEASES = 6  # of freed memory, during a load; after each, the next copies cost page faults
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone


def load_model(
    folder: Path, backend: Backend, quantize: str | None = None, rank: Rank = SINGLE_RANK
) -> Model:
    """Load one rank's part of the model, without the other ranks. `quantize` is int8 or int4."""
    config = read_config(folder)
    check_split(config, rank.count)
    decoder, blocks = config.decoder, []
    try:
        checkpoint = Checkpoint(folder, config, backend.device, quantize)
        if backend.device.type == "cpu":
            _check_fits(checkpoint.layer_bytes() // rank.count)
        # The largest tensors go first, while there is the most room for their copies.
        embeddings, lm_head = _embeddings_and_head(decoder, checkpoint, backend, bool(quantize))
        rotary = partial(rotary_table, positions=decoder.context_length, device=backend.device)
        context = BuildContext(checkpoint, backend, rank, cache(rotary))
        for index, (layer, residuals) in enumerate(decoder.layers.items()):
            if index % -(-len(decoder.layers) // RELEASES) == 0:
                _release_freed()
            blocks += [build_block(residual, layer, context) for residual in residuals]
        _release_freed()
    except OSError as error:
        raise ModelUnavailable(f"Cannot read the model's weights: {error}.") from error
    checkpoint.check_all_used()
    scale = decoder.embedding_scale
    return Model(config, checkpoint.quantization, embeddings, scale, blocks, lm_head)


def build_block(residual: Residual, layer: str, context: BuildContext) -> Block:
    """The block's first kernel takes the norm, so that a back end can fuse the two."""
    norm, summed = context.checkpoint.norm(residual.norm, layer), context.rank.summed
    match spec := residual.block:
        case Attention():
            return Block(*build_attention(spec, layer, norm, context), residual.scale)
        case Mlp():
            return Block(None, summed(build_mlp(spec, layer, norm, context)), residual.scale)
        case Experts():
            return Block(None, summed(build_experts(spec, layer, norm, context)), residual.scale)


def _embeddings_and_head(
    decoder: Decoder, checkpoint: Checkpoint, backend: Backend, quantize: bool
) -> tuple[Tensor, Linear]:
    shape = decoder.vocab_size, decoder.final_norm.size
    norm = checkpoint.norm(decoder.final_norm)
    norm = replace(norm, weight=norm.weight / decoder.logit_divisor)

    def head_of(matrix: Matrix) -> Linear:
        matrix = checkpoint.quantized(matrix, "int8" if quantize else None)
        return make_linear(backend, [matrix], norm, float32_output=True)

    # Writers keep either name of a tied pair, or both.
    names = decoder.embeddings, decoder.lm_head
    if decoder.tied_embeddings and not all(map(checkpoint.has, names)):
        table = checkpoint.tensors.read(f"{checkpoint.first_of(*names)}.weight", shape)
        return table, head_of(Matrix(Weight.dense(table)))
    lm_head = head_of(checkpoint.stored(decoder.lm_head, shape))
    return checkpoint.tensors.read(f"{decoder.embeddings}.weight", shape), lm_head


def _check_fits(weight_bytes: int) -> None:
    """Running out instead would get the process killed, and in a container its neighbours too."""
    if weight_bytes > (free := free_memory()):
        raise ModelUnavailable(
            f"The model's weights need at least {weight_bytes >> 20} MB, and this worker has "
            f"{free >> 20} MB free. Use a larger worker, or --quantize."
        )


def _release_freed() -> None:
    """Freed copies leave holes among the packed weights, which glibc would otherwise keep."""
    if _malloc_trim:
        _malloc_trim(0)
