"""What every block of a loaded model is, what a step gives it, and what it is built from.

Between kernels stand only gathers, and single multiplications or additions, whose results are
exact to the bit. Nothing waits for the device, and no shape depends on a value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.attention import AttentionMetadata
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.layers.parallel import Branch, Rank
from batchmill.worker.models.rope import Rope


@dataclass(frozen=True, eq=False)
class ForwardBatch(AttentionMetadata):
    """A step's inputs. All are int32, on the device."""

    tokens: Tensor  # [T]
    output_rows: Tensor  # [R]: the rows whose hidden states are returned; there may be none


class PagedState(NamedTuple):
    """State that is kept for each token, in the blocks of the KV cache."""

    allocate: Callable[[int], Tensor]  # room for so many blocks, which are its first axis

    @property
    def block_bytes(self) -> int:
        return self.allocate(1).nbytes


class TokenMixer(Protocol):
    """The part of a block that reads earlier tokens, from the state that it declares."""

    @property
    def state(self) -> PagedState: ...

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> Tensor: ...


class Block(NamedTuple):
    """residual += scale * branch(mixer(residual)). A branch works on each row alone."""

    mixer: TokenMixer | None
    branch: Branch
    scale: float


class BuildContext(NamedTuple):
    checkpoint: Checkpoint
    backend: Backend
    rank: Rank
    rotary_table: Callable[[Rope | None, int], Tensor]  # layers with the same settings share one
