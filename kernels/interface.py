"""The operations of a model step. `reference/` is their specification.

A back end is a set of factories. Each takes what is fixed when the model loads, on any device,
and returns a kernel that holds it in the back end's own layout. So the kernels that a model will
use are exactly those it asked for, and each can be checked, or replaced, as it is made. A factory
is told every size but the number of rows, because its check must run at those sizes.

Every kernel keeps one promise: the bits of a row's result depend on that row alone (for
attention, on its sequence's tokens so far), never on its place, its neighbours or the threads.

Activations are contiguous, one row a token. The residual stream and logits are float32, and so are
the inputs of a norm or a `full_precision` projection. Other activations have any of the back end's
`activation_dtypes`: float32, and on the Triton back end also the run's `dtype`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchmill.kernels.weights import Weight

BLOCK_TOKENS = 32  # tokens in a block of the KV cache
NO_TOKEN = -1  # stands for the choice from a row that has none


class UnusableDevice(ValueError):
    """The machine options ask for something that this machine does not have."""


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm: x / sqrt(mean(x²) + eps) * weight."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class Projection:
    """y = W · norm(x) + bias. If `gated`, y's halves then merge as silu(first) * second."""

    weight: Weight
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False
    full_precision: bool = False  # round no weight, input or output: for routers and rotations
    float32_output: bool = False  # never round the outputs: for logits and partial sums


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """[T, K] -> [T, N], or [T, N / 2] if gated."""

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """residual += scale * self(x), in place and without rounding self(x). Not if gated."""


class GroupedLinear(Protocol):
    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        """Multiply each (token, slot) pair by the matrix of its expert.

        experts: int32 [T, S].  x: [T, K], or [T * S, K] with a row for each pair.
        Returns [T * S, N], or [T * S, N / 2] if gated.
        """


class Router(Protocol):
    """Chooses experts for each token, and sums what they return."""

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """float32 [T, E] -> the S likeliest experts, int32 [T, S], and their shares, float32.

        The best comes first, and the lower id wins a tie. A row that is not finite gets valid
        ids and NaN shares.
        """

    def add_to(self, residual: Tensor, outputs: Tensor, shares: Tensor, scale: float = 1.0) -> None:
        """residual[t] += scale * Σ shares[t, s] * outputs[t * S + s], summed in slot order."""


class RowKernel(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Map each row of [T, width] on its own."""


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """One layer's attention. Query head i reads KV head i // (heads / kv_heads)."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # float32 [positions, head_dim] on the back end's device, shared by the layers: the cosines,
    # then the sines, by which RoPE turns the pairs (j, j + head_dim / 2).
    rotary: Tensor
    window: int | None = None  # position i sees j when i - window < j <= i
    query_norm: Norm | None = None  # for each head, before RoPE; both or neither
    key_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where the T rows of a step belong, among its S sequences. All int32, on the device.

    A sequence's rows are adjacent, at consecutive positions. Sequences that share leading blocks
    should be adjacent too: a kernel may then read those blocks once for all of them. No sequence
    shares a block that the step writes.

    Padding comes last. A padding row has position -1: it writes nothing and its output is zeros.
    A padding sequence has no rows.
    """

    positions: Tensor  # [T]
    sequence_of_row: Tensor  # [T]; 0 for padding
    first_rows: Tensor  # [S + 1]: sequence s owns rows first_rows[s] to first_rows[s + 1]
    block_tables: Tensor  # [S, B]: position p lies in block block_tables[s, p // BLOCK_TOKENS]


class Attention(Protocol):
    def new_cache(self, blocks: int) -> Tensor:
        """This layer's keys and values, at least as precise as the run's dtype. Its first axis
        is the block; its type and the rest of its layout are the kernel's own."""

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        """Norm and rotate, store the keys and values, and attend from the cache.

        [T, (heads + 2 * kv_heads) * head_dim] -> [T, heads * head_dim]. `qkv` may be overwritten.
        Slots past a sequence's last position may hold anything, NaN included.
        """


class Draws(NamedTuple):
    """How to draw from each of R rows of logits. All [R]; top_k is int32, the rest float32.

    The filters apply in this order, each to the renormalized remainder. Each keeps the likeliest
    token, and every token that ties with one it keeps.
    """

    temperature: Tensor  # positive
    min_p: Tensor  # 0: off
    top_k: Tensor  # 0: off
    top_p: Tensor  # 1: off
    max_surprise: Tensor  # Mirostat's μ, in bits; infinity: off
    uniform: Tensor  # in [0, 1): picks from the cumulative distribution, in the order of ids


class Scores(NamedTuple):
    """Log-probabilities over all of a row's logits."""

    logprobs: Tensor  # float32 [R]; NaN for a row that is not finite
    top_ids: Tensor  # int32 [R, top], among the real tokens; best first, lower id on a tie
    top_logprobs: Tensor  # float32 [R, top]


class SamplingKernel(Protocol):
    """Works on float32 logits [R, V]. Only ids below `tokens` (see the factory) are chosen."""

    def best(self, logits: Tensor) -> Tensor:
        """int32 [R]: the likeliest token, the lower id on a tie. NO_TOKEN if any of the row's V
        logits is not finite."""

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """A token for each row, int32 [R], and its surprise in bits after the filters, float32.

        -inf bans a token. A row with NaN or +inf among the real tokens, or with all of them
        banned, gives NO_TOKEN.
        """

    def score(self, logits: Tensor, targets: Tensor, top: int) -> Scores:
        """Score `targets`, int32 [R] below V, and list the `top` likeliest tokens."""


class Backend(Protocol):
    """Makes kernels for one device and one dtype.

    `dtype` is that of the KV cache. With float32, nothing is ever rounded below float32. With a
    16-bit type, a back end may also round a matmul's inputs: to that type, or to int8 in groups.
    """

    name: str
    device: torch.device
    dtype: torch.dtype
    isa: str | None  # the instruction set in use, such as avx512 or sm_90
    branch_rows: tuple[int, ...]  # row counts that between them reach every branch of a kernel
    activation_dtypes: tuple[torch.dtype, ...]  # that its kernels return, and so also take

    def linear(self, projection: Projection) -> Linear: ...

    def grouped_linear(self, experts: Sequence[Weight], gated: bool, slots: int) -> GroupedLinear:
        """The experts share one shape and one format; each may have its own `order`. A token has
        `slots` pairs."""

    def mixer(self, experts: int, slots: int, renormalize: bool, width: int | None) -> Router:
        """Shares are a softmax over all experts; `renormalize` makes the chosen ones sum to 1.

        `width` is that of the residual stream, or None if the mixer only routes.
        """

    def rms_norm(self, norm: Norm) -> RowKernel:
        """Its output is float32."""

    def gated_activation(self, width: int) -> RowKernel:
        """[T, 2 * width] -> [T, width]: silu(first half) * second half."""

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def sampler(self, tokens: int, width: int) -> SamplingKernel:
        """`tokens` counts the ids that the tokenizer knows. A row has `width` logits, no fewer."""
