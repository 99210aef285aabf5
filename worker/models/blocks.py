"""The blocks that a family composes, as plain data. `worker/layers` builds and runs them.

A tensor's name is relative to the layer or block that holds it. Where writers disagree on a name,
each spelling is listed, and the first that the checkpoint has is used. Biases are applied wherever
the checkpoint has them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from batchmill.kernels.activations import Activation
from batchmill.worker.models.rope import Rope


@dataclass(frozen=True)
class RmsNorm:
    """Its weight is (the stored one + offset) * factor."""

    name: str | None  # None: no weight is stored, and ones stand in
    size: int
    eps: float
    offset: float = 0.0
    factor: float = 1.0
    tensor: str = "weight"


@dataclass(frozen=True)
class Fused:
    """One of several matrices that are stored as one, whose rows are runs of `sizes`, repeated."""

    name: str
    sizes: tuple[int, ...]
    index: int


Source = str | Fused


def fused(name: str, *sizes: int) -> tuple[Fused, ...]:
    return tuple(Fused(name, sizes, index) for index in range(len(sizes)))


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention."""

    name: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False  # the checkpoint must have them
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None  # of each query head and key head
    norms_span_heads: bool = False  # those are of all the queries, and of all the keys
    value_norm: RmsNorm | None = None
    projections: tuple[Source, Source, Source] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    gate: Source | None = None  # its sigmoid multiplies the heads' outputs
    sinks: str | None = None
    kv_layer: str | None = None  # an earlier layer, whose keys and values this one reads
    # (beta, length): a query is multiplied by 1 + beta * log(1 + position // length).
    query_growth: tuple[float, int] | None = None


@dataclass(frozen=True)
class LinearAttention:
    """A convolution, then the gated delta rule or Mamba2 (`kernels.ops.recurrent`), then a gated
    norm. Mamba2's C, B and x are the queries, keys and values, and its groups the key heads."""

    name: str
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    projections: tuple[Source, Source, Source]
    gate: Source
    step: Source
    beta: Source | None  # None: Mamba2
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class ShortConvolution:
    """out(C * convolution(B * x)), where B, C and x are the thirds of one projection."""

    name: str
    hidden_size: int
    taps: int


GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")
STACKED = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x), up(x))), or with no activation, down(relu(up(x))²)."""

    name: str
    hidden_size: int
    intermediate_size: int
    activation: Activation | None
    projections: tuple[tuple[Source, ...], ...] = (GATE_UP_DOWN,)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes, weighted by the sigmoid of its gate."""

    mlp: Mlp
    gate: str


@dataclass(frozen=True)
class Experts:
    """A mixture of experts."""

    names: tuple[str, ...]
    hidden_size: int
    expert: Mlp  # expert i is stored as `<its name>.<i>`, unless all are stacked
    count: int
    per_token: int
    renormalize: bool  # the chosen experts' routing weights sum to 1
    routers: tuple[str, ...] = ("gate",)
    router_norm: RmsNorm | None = None  # if the router does not share the experts' norm
    sigmoid_bias: str | None = None  # with it, the router takes sigmoids and no softmax
    routing_scale: float = 1.0
    expert_scales: str | None = None  # a factor for each expert's routing weight
    stacked: tuple[tuple[str, str], ...] = (STACKED,)  # all the gates and ups, and all the downs
    interleaved: bool = False  # a stack alternates the rows of gate and up
    transposed: bool = False  # a stack of floats is [experts, inputs, outputs]
    latent: tuple[str, str] | None = None  # projections to the experts' width, and back
    shared: SharedExpert | None = None


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gemma 4's: a second embedding of the token for each layer, gated by the residual stream."""

    layer: int
    layers: int
    table_shape: tuple[int, int]  # the tokens, and one layer's width
    hidden_size: int
    activation: Activation
    eps: float


@dataclass(frozen=True)
class Parallel:
    """The sum of what several blocks would add to the same residual stream."""

    parts: "tuple[Residual, ...]"


Mixer = Attention | LinearAttention | ShortConvolution
Block = Mixer | Mlp | Experts | PerLayerEmbedding


@dataclass(frozen=True)
class Residual:
    """x = (x + scale * post_norm(block(norm(x)))) * rescale."""

    norm: RmsNorm | None
    block: Block | Parallel
    scale: float = 1.0
    post_norm: RmsNorm | None = None
    rescale: str | None = None  # a tensor of one value

    def blocks(self) -> Iterator[Block]:
        if isinstance(self.block, Parallel):
            for part in self.block.parts:
                yield from part.blocks()
        else:
            yield self.block


@dataclass(frozen=True)
class Decoder:
    layers: dict[str, list[Residual]]  # by name, in order
    final_norm: RmsNorm
    vocab_size: int
    context_length: int
    tied_embeddings: bool
    embedding_scale: float = 1.0
    embedding_norm: RmsNorm | None = None
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    embeddings: str = "model.embed_tokens"
    lm_head: str = "lm_head"

    @property
    def blocks(self) -> list[Block]:
        return [
            b for layer in self.layers.values() for residual in layer for b in residual.blocks()
        ]
