"""From a model's description to its layers."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import RowKernel, SoftCap
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.layers.attention import build_attention
from batchmill.worker.layers.block import Block, BuildContext, TokenMixer
from batchmill.worker.layers.embedding import Embedding, build_per_layer_embedding
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.layers.mlp import build_mlp
from batchmill.worker.layers.model import Model
from batchmill.worker.layers.moe import build_experts
from batchmill.worker.layers.norms import SummedBranches
from batchmill.worker.layers.parallel import Branch, Rank
from batchmill.worker.layers.recurrent import build_linear_attention, build_short_convolution
from batchmill.worker.loader.heads import Head, dense_layers, head_layer
from batchmill.worker.models import blocks
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.rope import Rope

RELEASES = 6  # of freed memory, during a load; after each, the next copies cost page faults
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone


def build_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    rank: Rank,
    rotary_table: Callable[[Rope, int], Tensor],
    int8_cache: bool = False,
) -> Model:
    decoder, built = config.decoder, []
    if config.pools and not _was_saved_with_head(decoder, checkpoint):
        config = replace(config, generates=False)
    # The largest tensors go first, while there is the most room for their copies.
    if config.generates:
        table, lm_head = _embeddings_and_head(decoder, checkpoint, backend)
    else:
        shape = decoder.vocab_size, decoder.final_norm.size
        table, lm_head = checkpoint.table(f"{decoder.embeddings}.weight", shape), None
    pooler = _pooler(config, checkpoint, backend) if config.pools else None
    norm = decoder.embedding_norm
    embed = Embedding(
        table, decoder.embedding_scale, backend.make(checkpoint.norm(norm)) if norm else None
    )
    context = BuildContext(
        checkpoint, backend, rank, config.context_length, rotary_table, embed, int8_cache
    )
    for index, (layer, residuals) in enumerate(decoder.layers.items()):
        if index % -(-len(decoder.layers) // RELEASES) == 0:
            _release_freed()
        built += [build_block(residual, layer, context) for residual in residuals]
    _release_freed()
    limit = decoder.logit_cap if config.generates else None
    cap = backend.make(SoftCap(config.vocab_size, limit)) if limit else None
    return Model(config, checkpoint.quantization, embed, built, lm_head, cap, pooler)


def build_block(residual: blocks.Residual, layer: str, context: BuildContext) -> Block:
    checkpoint = context.checkpoint
    mixer, branches = _build_parts(residual, layer, context)
    branch = branches[0]
    if residual.post_norm or len(branches) > 1:
        norm = checkpoint.norm(residual.post_norm, layer) if residual.post_norm else None
        branch = SummedBranches(branches, context.backend.make(norm) if norm else None)
    rescale = checkpoint.vector(f"{layer}.{residual.rescale}", 1) if residual.rescale else None
    return Block(mixer, branch, residual.scale, rescale)


def _build_parts(
    residual: blocks.Residual, layer: str, context: BuildContext
) -> tuple[TokenMixer | None, list[Branch]]:
    """The block's first kernel takes the norm, so that a back end can fuse the two."""
    norm = context.checkpoint.norm(residual.norm, layer) if residual.norm else None
    mixer: TokenMixer | None = None
    match spec := residual.block:
        case blocks.Attention():
            mixer, branch = build_attention(spec, layer, norm, context)
        case blocks.LinearAttention():
            mixer, branch = build_linear_attention(spec, layer, norm, context)
        case blocks.ShortConvolution():
            mixer, branch = build_short_convolution(spec, layer, norm, context)
        case blocks.PerLayerEmbedding():
            mixer, branch = build_per_layer_embedding(spec, layer, context)
        case blocks.Mlp():
            branch = context.rank.summed(build_mlp(spec, layer, norm, context))
        case blocks.Experts():
            assert norm is not None
            branch = context.rank.summed(build_experts(spec, layer, norm, context))
        case blocks.Parallel():
            return None, [build_block(part, layer, context).branch for part in spec.parts]
    return mixer, [branch]


def _embeddings_and_head(
    decoder: blocks.Decoder, checkpoint: Checkpoint, backend: Backend
) -> tuple[Tensor, RowKernel]:
    shape = decoder.vocab_size, decoder.final_norm.size
    norm = checkpoint.norm(decoder.final_norm)
    norm = replace(norm, weight=norm.weight / decoder.logit_divisor)

    def head_of(matrix: Matrix) -> Linear:
        return make_linear(backend, [checkpoint.as_head(matrix)], norm, float32_output=True)

    # Writers keep either name of a tied pair, or both.
    names = decoder.embeddings, decoder.lm_head
    if decoder.tied_embeddings and not all(map(checkpoint.has, names)):
        table = checkpoint.table(f"{checkpoint.first_of(*names)}.weight", shape)
        return table, head_of(Matrix(Weight.dense(table)))
    lm_head = head_of(checkpoint.stored(decoder.lm_head, shape))
    return checkpoint.table(f"{decoder.embeddings}.weight", shape), lm_head


def _was_saved_with_head(decoder: blocks.Decoder, checkpoint: Checkpoint) -> bool:
    """Qwen3-Embedding's config.json names a causal model, but its weights are a bare decoder's."""
    table = f"{decoder.embeddings}.weight"
    if checkpoint.has(decoder.lm_head):
        return True
    if not decoder.tied_embeddings or not checkpoint.has_tensor(table):
        return False
    return checkpoint.tensors.stored_name(table).count(".") > 1


def _pooler(config: ModelConfig, checkpoint: Checkpoint, backend: Backend) -> RowKernel:
    norm = config.decoder.final_norm
    steps: Head = [backend.make(checkpoint.norm(norm))]
    if config.pooling and config.pooling.task == "score":
        steps += head_layer(checkpoint.stored("score", (1, norm.size)), backend, False)
    steps += dense_layers(checkpoint.folder, config, backend)
    return lambda rows: reduce(lambda x, step: step(x), steps, rows)


def _release_freed() -> None:
    """Freed copies leave holes among the packed weights, which glibc would otherwise keep."""
    if _malloc_trim:
        _malloc_trim(0)
