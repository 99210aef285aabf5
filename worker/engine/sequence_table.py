"""The numbers that each step reads and writes, as arrays with an index for each sequence.

A step of a thousand sequences then takes a few array operations, and Python runs only for those to
which something happens: a start, a new block, an end.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_FIRST_SIZE = 64


class Table:
    """Each attribute that is an array is a column."""

    size = _FIRST_SIZE

    def column(self, dtype: type = np.int64, *shape: int) -> NDArray[Any]:
        return np.zeros((self.size, *shape), dtype)

    def make_room_for(self, index: int) -> None:
        while index >= self.size:
            self.size *= 2
            for name, column in list(vars(self).items()):
                if isinstance(column, np.ndarray):
                    setattr(self, name, np.concatenate([column, np.zeros_like(column)]))


class SequenceTable(Table):
    """Lengths count the prompt too. A sequence keeps its index until it leaves the engine."""

    def __init__(self) -> None:
        self.sequences = self.column(object)
        self.run = self.column()  # a new number with each start; 0 while it is not running
        self.prompt_length = self.column()
        self.length = self.column()
        self.max_length = self.column()
        self.expected_length = self.column()
        self.last_token = self.column(np.int32)
        self.scores_prompt = self.column(bool)
        self.candidates_start = self.column()  # its first position with candidates, if any has
        self.pools = self.column(bool)
        self.computed = self.column()
        self.in_flight = self.column()  # further tokens, in a step that is launched but not read
        self.has_placeholder = self.column(bool)  # that step samples a token, for the next one
        self.room = self.column()  # tokens for which it is known to have blocks of both kinds
        self.shared_blocks = self.column()  # that others held already when it started
        self.state_slots = self.column(np.int32, 2)  # of recurrent state: to read, and to write
        self._vacant: list[int] = []
        self._used = 0

    def occupy(self, sequence: object) -> int:
        if not self._vacant:
            self.make_room_for(self._used)
            self._vacant.append(self._used)
            self._used += 1
        index = self._vacant.pop()
        self.sequences[index] = sequence
        return index

    def vacate(self, index: int) -> None:
        self.sequences[index] = None
        self._vacant.append(index)

    def append_tokens(self, indices: Indices, tokens: NDArray[np.int32]) -> None:
        self.length[indices] += 1
        self.last_token[indices] = tokens
        for sequence, token in zip(self.sequences[indices].tolist(), tokens.tolist(), strict=True):
            sequence.tokens.append(token)
