"""A step's inputs as arrays on the host, from which every rank makes its `ForwardBatch`."""

from dataclasses import fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from batchmill.worker.engine.sequence import Chunk
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.layers.block import ForwardBatch

Integers = NDArray[np.integer]

_ARRAYS = [field.name for field in fields(ForwardBatch) if field.name != "tokens"]


class HostBatch(NamedTuple):
    """A `ForwardBatch`'s fields without the tokens, which may be known only on a device."""

    positions: Integers
    sequence_of_row: Integers
    first_rows: Integers
    block_tables: Integers
    output_rows: Integers
    copies: list[tuple[int, int]]  # of one block to another, before the forward pass

    @classmethod
    def of(cls, chunks: list[Chunk], first_rows: list[int], output_rows: list[int]) -> Self:
        tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
        copies = []
        for table, (sequence, _, _) in zip(tables, chunks, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
            if sequence.pending_copy and not sequence.in_flight:
                copies.append(sequence.pending_copy)
        firsts = np.array(first_rows)
        sequence_of_row = np.arange(len(chunks)).repeat(firsts[1:] - firsts[:-1])
        offsets = np.array([chunk.start for chunk in chunks]) - firsts[:-1]
        positions = np.arange(first_rows[-1]) + offsets[sequence_of_row]
        outputs = np.array(output_rows, np.int32)
        return cls(positions, sequence_of_row, firsts, tables, outputs, copies)

    @classmethod
    def dummy(cls, size: int) -> "HostBatch":
        """A step of this size that writes only the first slot of block 0."""
        zero = np.zeros(1, np.int32)
        return cls(zero, zero, np.arange(2), zero[None], zero, []).padded(size)

    def padded(self, size: int) -> "HostBatch":
        """With `size` rows, sequences and output rows. Padding sequences get no block table."""
        return self._replace(
            positions=_extended(self.positions, size, -1),
            sequence_of_row=_extended(self.sequence_of_row, size, 0),
            first_rows=_extended(self.first_rows, size + 1, self.first_rows[-1]),
            output_rows=_extended(self.output_rows, size, 0),
        )

    def on_device(self, tokens: Tensor) -> ForwardBatch:
        arrays = {name: to_device(getattr(self, name), np.int32, tokens.device) for name in _ARRAYS}
        return ForwardBatch(tokens=tokens, **arrays)


def _extended(array: Integers, length: int, filler: int) -> Integers:
    extended = np.full(length, filler, np.int32)
    extended[: len(array)] = array
    return extended
