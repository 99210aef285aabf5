"""A step's inputs as arrays on the host, from which every rank makes its `ForwardBatch`."""

from array import array
from dataclasses import fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from batchmill.worker.engine.chunks import Chunks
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
    def of(cls, chunks: Chunks, first_rows: Integers, output_rows: Integers) -> Self:
        sequences, table = chunks.sequences, chunks.table
        starting = chunks[chunks.is_in_prompt & (table.in_flight[chunks.indices] == 0)].sequences
        sequence_of_row = np.arange(len(chunks)).repeat(chunks.ends - chunks.starts)
        offsets = chunks.starts - first_rows[:-1]
        windows: Integers = np.zeros((1, 1), np.int32)
        if sequences[0].window_blocks:  # all the sequences of a model have the same kinds of state
            windows = _table([sequence.window_blocks for sequence in sequences])
        return cls(
            np.arange(first_rows[-1]) + offsets[sequence_of_row],
            sequence_of_row,
            first_rows,
            _table([sequence.blocks for sequence in sequences]),
            windows,
            table.state_slots[chunks.indices],
            output_rows,
            [s.pending_copy for s in starting if s.pending_copy],
            [s.window_copy for s in starting if s.window_copy],
        )

    @classmethod
    def dummy(cls, size: int) -> "HostBatch":
        """A step of this size that writes only slot 0, and the first token of each block 0."""
        zero, slots = np.zeros(1, np.int32), np.zeros((1, 2), np.int32)
        tables = zero[None], zero[None]
        return cls(zero, zero, np.arange(2), *tables, slots, zero, [], []).padded(size, size)

    def padded(self, rows: int, sequences: int) -> "HostBatch":
        """With an output row for each sequence. Padding sequences get no block table."""
        return self._replace(
            positions=_extended(self.positions, rows, -1),
            sequence_of_row=_extended(self.sequence_of_row, rows, 0),
            first_rows=_extended(self.first_rows, sequences + 1, self.first_rows[-1]),
            state_slots=_extended(self.state_slots, sequences, 0),
            output_rows=_extended(self.output_rows, sequences, 0),
        )

    def on_device(self, tokens: Tensor) -> ForwardBatch:
        arrays = {name: to_device(getattr(self, name), np.int32, tokens.device) for name in _ARRAYS}
        return ForwardBatch(tokens=tokens, **arrays)


def _table(rows: "list[array[int]]") -> Integers:
    lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    is_used = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
    table = np.zeros(is_used.shape, np.int32)
    table[is_used] = np.frombuffer(b"".join(rows), np.int32)
    return table


def _extended(values: Integers, length: int, filler: int) -> Integers:
    extended = np.full((length, *values.shape[1:]), filler, np.int32)
    extended[: len(values)] = values
    return extended
