"""One job's sequences in the scheduler: those that run, and the order in which the others start."""

import heapq
from itertools import count

import numpy as np

from batchmill.worker.engine.scheduling.answer_lengths import AnswerLengths
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices

# Arrivals are sorted by prefix. Within a window of them the long ones start first, so that the
# batch stays full to the end, while sharers of a prefix still run close together.
_ARRIVAL_WINDOW = 256

Entry = tuple[int, int, int, Sequence]


class JobQueue:
    def __init__(self, share: float) -> None:
        self.share = share
        self.running: dict[Sequence, int] = {}  # oldest first, each with its index
        self.waiting: set[Sequence] = set()
        self.waiting_output = 0  # the sum of their `max_tokens`
        self.starved_steps = 0  # in a row, in which it ran nothing and found no room to start
        self.pause_steps = 0.0  # until its next start, where those are spaced out
        self.steps_passed_over = 0  # in a row, in which other jobs got all the tokens
        self.answer_lengths = AnswerLengths()
        self._heap: list[Entry] = []  # may hold sequences that have been removed
        self._arrivals = count()

    @property
    def newest(self) -> Sequence:
        return next(reversed(self.running))

    @property
    def indices(self) -> Indices:
        return np.fromiter(self.running.values(), np.intp, len(self.running))

    def push(self, sequence: Sequence) -> None:
        """A sequence that has run before goes ahead of all that have not."""
        arrival = next(self._arrivals)
        window = -1 if sequence.cached_tokens is not None else arrival // _ARRIVAL_WINDOW
        heapq.heappush(self._heap, (window, -sequence.request.max_tokens, arrival, sequence))
        self.waiting.add(sequence)
        self.waiting_output += sequence.request.max_tokens

    def discard(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self.waiting_output -= sequence.request.max_tokens

    def pop(self) -> Entry | None:
        """The next to start. If it does not start, its entry must be put back."""
        while self._heap:
            entry = heapq.heappop(self._heap)
            if entry[-1] in self.waiting:
                return entry
        return None

    def peek(self) -> Sequence | None:
        if entry := self.pop():
            self.put_back([entry])
        return entry[-1] if entry else None

    def put_back(self, entries: list[Entry]) -> None:
        for entry in entries:
            heapq.heappush(self._heap, entry)
