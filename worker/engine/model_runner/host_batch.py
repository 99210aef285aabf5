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
    window_tables: Integers
    state_slots: Integers
    output_rows: Integers
    copies: list[tuple[int, int]]  # of one block to another, before the forward pass
    window_copies: list[tuple[int, int]]

    @classmethod
    def of(cls, chunks: list[Chunk], first_rows: list[int], output_rows: list[int]) -> Self:
        sequences = [chunk.sequence for chunk in chunks]
        starting = [s for s in sequences if s.pending_copy and not s.in_flight]
        firsts = np.array(first_rows)
        sequence_of_row = np.arange(len(chunks)).repeat(firsts[1:] - firsts[:-1])
        offsets = np.array([chunk.start for chunk in chunks]) - firsts[:-1]
        # All the sequences of a model have the same kinds of state.
        windows: Integers = np.zeros((1, 1), np.int32)
        slots = np.zeros((len(chunks), 2), np.int32)
        if sequences[0].window_blocks:
            windows = _table([sequence.window_blocks for sequence in sequences])
        if any(sequences[0].state_slots):
            slots = np.array([sequence.state_slots for sequence in sequences], np.int32)
        return cls(
            np.arange(first_rows[-1]) + offsets[sequence_of_row],
            sequence_of_row,
            firsts,
            _table([sequence.blocks for sequence in sequences]),
            windows,
            slots,
            np.array(output_rows, np.int32),
            [s.pending_copy for s in starting if s.pending_copy],
            [s.window_copy for s in starting if s.window_copy],
        )

    @classmethod
    def dummy(cls, size: int) -> "HostBatch":
        """A step of this size that writes only slot 0, and the first token of each block 0."""
        zero, slots = np.zeros(1, np.int32), np.zeros((1, 2), np.int32)
        tables = zero[None], zero[None]
        return cls(zero, zero, np.arange(2), *tables, slots, zero, [], []).padded(size)

    def padded(self, size: int) -> "HostBatch":
        """With `size` rows, sequences and output rows. Padding sequences get no block table."""
        return self._replace(
            positions=_extended(self.positions, size, -1),
            sequence_of_row=_extended(self.sequence_of_row, size, 0),
            first_rows=_extended(self.first_rows, size + 1, self.first_rows[-1]),
            state_slots=_extended(self.state_slots, size, 0),
            output_rows=_extended(self.output_rows, size, 0),
        )

    def on_device(self, tokens: Tensor) -> ForwardBatch:
        arrays = {name: to_device(getattr(self, name), np.int32, tokens.device) for name in _ARRAYS}
        return ForwardBatch(tokens=tokens, **arrays)


def _table(rows: list[list[int]]) -> Integers:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def _extended(array: Integers, length: int, filler: int) -> Integers:
    extended = np.full((length, *array.shape[1:]), filler, np.int32)
    extended[: len(array)] = array
    return extended
