"""A step that is being planned."""

from collections.abc import Hashable

from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.scheduling.fairness import FairShares
from batchmill.worker.engine.scheduling.job_queue import JobQueue
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices, SequenceTable


class Plan:
    def __init__(self, table: SequenceTable, budget: int, shares: FairShares) -> None:
        self.budget = budget  # the tokens that are left
        self.shares = shares
        self.preempted: set[JobQueue] = set()
        self.prefilling: set[Hashable] | None = None  # each running prompt's `coming_prefix`
        self.tokens = table.column()  # of each sequence
        self._table = table

    def take(self, sequence: Sequence, tokens: int) -> None:
        self.tokens[sequence.index] = tokens
        self.budget -= tokens

    def take_one_each(self, indices: Indices) -> None:
        self.tokens[indices] = 1
        self.budget -= len(indices)

    def give_back(self, sequence: Sequence) -> None:
        self.budget += int(self.tokens[sequence.index])
        self.tokens[sequence.index] = 0

    def chunks(self) -> Chunks:
        """In the order of their blocks: attention reads a prefix once for adjacent sharers."""
        table, indices = self._table, self.tokens.nonzero()[0]
        keys = [sequence.blocks.tobytes() for sequence in table.sequences[indices].tolist()]
        indices = indices[sorted(range(len(keys)), key=keys.__getitem__)]
        starts = table.computed[indices] + table.in_flight[indices]
        return Chunks(table, indices, starts, starts + self.tokens[indices], table.run[indices])
