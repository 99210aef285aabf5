"""What every block of a loaded model is, what a step gives it, and what it is built from.

Between kernels stand only gathers, and single multiplications or additions, whose results are
exact to the bit. Nothing waits for the device, and no shape depends on a value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.attention import AttentionMetadata
from batchmill.kernels.ops.recurrent import RecurrentMetadata
from batchmill.worker.checkpoint.reader import Checkpoint
from batchmill.worker.layers.parallel import Branch, Rank
from batchmill.worker.models.rope import Rope


@dataclass(frozen=True, eq=False)
class ForwardBatch(AttentionMetadata):
    """A step's inputs. All are int32, on the device."""

    window_tables: Tensor  # the block tables of the layers with a sliding window
    state_slots: Tensor  # as in `RecurrentMetadata`
    tokens: Tensor  # [T]
    output_rows: Tensor  # [R]: the rows whose hidden states are returned; there may be none

    @cached_property
    def windowed(self) -> AttentionMetadata:
        rows = self.positions, self.sequence_of_row, self.first_rows
        return AttentionMetadata(*rows, self.window_tables)

    @property
    def recurrent(self) -> RecurrentMetadata:
        rows = self.positions, self.sequence_of_row, self.first_rows
        return RecurrentMetadata(*rows, self.state_slots)


class StateKind(Enum):
    """Each kind has a pool of its own."""

    FULL = auto()  # blocks of keys and values, for every token
    WINDOW = auto()  # the same, freed behind a sliding window
    RECURRENT = auto()  # slots of one size, however long the sequence


@dataclass(frozen=True, eq=False)
class State:
    """What a block keeps between steps."""

    kind: StateKind
    allocate: Callable[[int], Tensor]  # room for so many blocks or slots, which are its first axis
    window: int = 0

    @property
    def unit_bytes(self) -> int:
        return self.allocate(1).nbytes


Caches = Mapping[State, Tensor]


class TokenMixer(Protocol):
    """The part of a block that needs a row's token, or earlier ones from the states it declares."""

    @property
    def states(self) -> tuple[State, ...]: ...

    def __call__(self, x: Tensor, batch: ForwardBatch, caches: Caches) -> Tensor: ...


class Block(NamedTuple):
    """residual += scale * branch(mixer(residual)). A branch works on each row alone."""

    mixer: TokenMixer | None
    branch: Branch
    scale: float
    rescale: Tensor | None = None  # then the whole residual stream is multiplied by this


@dataclass(frozen=True)
class BuildContext:
    checkpoint: Checkpoint
    backend: Backend
    rank: Rank
    context_length: int
    rotary_table: Callable[[Rope, int], Tensor]  # layers with the same settings share one
    embed: Callable[[Tensor], Tensor]
    int8_cache: bool = False
    kv_states: dict[str, State] = field(default_factory=dict)  # of the layers built so far
