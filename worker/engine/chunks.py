"""What one step computes of each of its sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices, Mask, SequenceTable


class Chunk(NamedTuple):
    """A step computes the tokens from `start` up to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass(eq=False, slots=True)
class Chunks:
    """A step's chunks, as arrays. Select the few that need Python, and iterate over those."""

    table: SequenceTable
    indices: Indices
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    runs: NDArray[np.int64]  # an index may pass to another sequence while the step is under way

    @classmethod
    def none(cls, table: SequenceTable) -> "Chunks":
        return cls(table, *np.zeros((4, 0), np.int64))

    @property
    def sequences(self) -> list[Sequence]:
        sequences: list[Sequence] = self.table.sequences[self.indices].tolist()
        return sequences

    @property
    def is_running(self) -> Mask:
        """False where a sequence has stopped since the step was planned."""
        is_same: Mask = self.table.run[self.indices] == self.runs
        return is_same

    @property
    def is_in_prompt(self) -> Mask:
        return self.starts < self.table.prompt_length[self.indices]

    def still_running(self) -> "Chunks":
        return self if (is_running := self.is_running).all() else self[is_running]

    def __getitem__(self, which: Mask | Indices) -> "Chunks":
        return Chunks(
            self.table, self.indices[which], self.starts[which], self.ends[which], self.runs[which]
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, self.sequences, self.starts.tolist(), self.ends.tolist())
