"""Self-attention over the paged KV cache. A rank holds some of the heads."""

from dataclasses import dataclass

from torch import Tensor

from batchmill.kernels.ops.attention import Attention, AttentionSpec
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import Norm
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.errors import ModelError
from batchmill.worker.layers.block import BuildContext, ForwardBatch, PagedState
from batchmill.worker.layers.linear import make_linear
from batchmill.worker.layers.parallel import Branch
from batchmill.worker.models import blocks


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear  # with the norm before it
    attend: Attention

    @property
    def state(self) -> PagedState:
        return PagedState(self.attend.new_cache)

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> Tensor:
        return self.attend(self.qkv(x), batch, cache)


def build_attention(
    spec: blocks.Attention, layer: str, norm: Norm, context: BuildContext
) -> tuple[SelfAttention, Branch]:
    """The token mixer, and the output projection that follows it."""
    checkpoint, backend, rank, rotary_table = context
    prefix, head_dim = f"{layer}.{spec.name}", spec.head_dim
    query, key, value, output = (f"{prefix}.{name}" for name in spec.projections)

    def projection(name: str, heads: int) -> Matrix:
        if spec.qkv_bias and f"{name}.bias" not in checkpoint.tensors:
            raise ModelError(f"The checkpoint has no tensor {name}.bias.")
        shape = heads * head_dim, spec.hidden_size
        return checkpoint.matrix(name, shape, rank.shard(heads, head_dim), after=norm)

    heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
    qkv = make_linear(backend, list(map(projection, (query, key, value), heads)), norm)
    kernel = AttentionSpec(
        len(rank.shard(spec.num_heads)),
        len(rank.shard(spec.num_kv_heads)),
        head_dim,
        spec.scale,
        rotary_table(spec.rope, head_dim),
        spec.window,
        *(checkpoint.norm(head_norm, prefix) for head_norm in spec.qk_norms or ()),
    )
    shape = spec.hidden_size, spec.num_heads * head_dim
    matrix = checkpoint.matrix(output, shape, columns=rank.shard(spec.num_heads, head_dim))
    mixer = SelfAttention(qkv, backend.make(kernel))
    return mixer, rank.summed(make_linear(backend, [matrix]), matrix.scattered_inputs)
