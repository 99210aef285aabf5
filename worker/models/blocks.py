"""The blocks that a family composes, as plain data. `worker/layers` builds and runs them.

A tensor's name is relative to the layer or block that holds it. Where writers disagree on a name,
each spelling is listed, and the first that the checkpoint has is used.
"""

from dataclasses import dataclass

from batchmill.kernels.activations import Activation
from batchmill.worker.models.rope import Rope


@dataclass(frozen=True)
class RmsNorm:
    name: str
    size: int
    eps: float


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention. Biases are applied wherever the checkpoint has them."""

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
    projections: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")


GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")
STACKED = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))."""

    name: str
    hidden_size: int
    intermediate_size: int
    activation: Activation
    projections: tuple[tuple[str, str, str], ...] = (GATE_UP_DOWN,)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes, weighted by the sigmoid of its gate."""

    mlp: Mlp
    gate: str


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, with a softmax router."""

    names: tuple[str, ...]
    expert: Mlp  # expert i is stored as `<its name>.<i>`, unless all are stacked
    count: int
    per_token: int
    renormalize: bool  # the chosen experts' routing weights sum to 1
    routers: tuple[str, ...] = ("gate",)
    stacked: tuple[tuple[str, str], ...] = (STACKED,)  # all the gates and ups, and all the downs
    shared: SharedExpert | None = None


@dataclass(frozen=True)
class Residual:
    """x += scale * block(norm(x))."""

    norm: RmsNorm
    block: Attention | Mlp | Experts
    scale: float = 1.0


@dataclass(frozen=True)
class Decoder:
    layers: dict[str, list[Residual]]  # by name, in order
    final_norm: RmsNorm
    vocab_size: int
    context_length: int
    tied_embeddings: bool
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    embeddings: str = "model.embed_tokens"
    lm_head: str = "lm_head"

    @property
    def blocks(self) -> list[Attention | Mlp | Experts]:
        return [residual.block for layer in self.layers.values() for residual in layer]
