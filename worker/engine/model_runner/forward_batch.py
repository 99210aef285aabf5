"""Where a step's rows belong, as arrays on the host."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from batchmill.kernels.ops.attention import AttentionMetadata
from batchmill.worker.engine.scheduling.scheduler import Chunk
from batchmill.worker.engine.transfer import to_device

Integers = NDArray[np.integer]


class ForwardBatch(NamedTuple):
    """What a forward pass needs besides its tokens."""

    positions: Integers
    sequence_of_row: Integers
    first_rows: Integers
    block_tables: Integers
    wanted_rows: list[int]  # whose hidden states are returned
    copies: list[tuple[int, int]]  # of one block to another, before the pass

    @classmethod
    def of(cls, chunks: list[Chunk], first_rows: list[int], wanted_rows: list[int]) -> Self:
        tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
        copies = []
        for table, (sequence, _, _) in zip(tables, chunks, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
            if sequence.copy_from is not None and not sequence.in_flight:
                copies.append((sequence.copy_from, sequence.blocks[len(sequence.path) - 1]))
        firsts = np.array(first_rows)
        sequence_of_row = np.arange(len(chunks)).repeat(firsts[1:] - firsts[:-1])
        offsets = np.array([chunk.start for chunk in chunks]) - firsts[:-1]
        positions = np.arange(first_rows[-1]) + offsets[sequence_of_row]
        return cls(positions, sequence_of_row, firsts, tables, wanted_rows, copies)

    @classmethod
    def rehearsal(cls, size: int) -> "ForwardBatch":
        """A step of this size that writes only the first slot of block 0."""
        zero = np.zeros(1, np.int32)
        return cls(zero, zero, np.arange(2), zero[None], [], []).padded(size)

    def padded(self, size: int) -> "ForwardBatch":
        """With `size` rows, sequences and wanted rows. Padding sequences get no table."""
        return self._replace(
            positions=_extended(self.positions, size, -1),
            sequence_of_row=_extended(self.sequence_of_row, size, 0),
            first_rows=_extended(self.first_rows, size + 1, self.first_rows[-1]),
            wanted_rows=self.wanted_rows + [0] * (size - len(self.wanted_rows)),
        )

    def batch(self, device: torch.device) -> AttentionMetadata:
        return AttentionMetadata(*(to_device(array, np.int32, device) for array in self[:4]))


def _extended(array: Integers, length: int, filler: int) -> Integers:
    extended = np.full(length, filler, np.int32)
    extended[: len(array)] = array
    return extended
