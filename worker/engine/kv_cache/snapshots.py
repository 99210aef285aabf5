"""The slots of recurrent state: two for each running sequence, and snapshots where prompts fork.

A step reads one of a sequence's slots and writes the other, so a step that fails changes nothing.
State cannot be rewound, so a cache hit reaches only as far as a snapshot. A prompt's chunk ends
where a waiting prompt parts from it, and the slot that it wrote is kept, without a copy.
"""

from collections.abc import Iterator

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.kv_cache.block_pool import BlockPool
from batchmill.worker.engine.kv_cache.forks import Forks
from batchmill.worker.engine.kv_cache.prefix_cache import (
    TOKEN_BYTES,
    Match,
    Node,
    PrefixCache,
    Tokens,
)
from batchmill.worker.engine.kv_cache.sizes import SLOTS_A_SEQUENCE, blocks_for
from batchmill.worker.engine.sequence import Sequence

WORTH_SHARING = 4  # tokens; for fewer, a sequence neither waits nor takes a snapshot


class RecurrentSlots:
    def __init__(self, slots: int, prefixes: PrefixCache) -> None:
        self.pool = BlockPool(slots, on_evict=self._drop)
        self.max_sequences = int(slots / SLOTS_A_SEQUENCE)  # so a slot is always available
        self.forks = Forks()
        # A snapshot is found by the node of its last whole block, and the tokens after that.
        self._snapshots: dict[Node, dict[Tokens, int]] = {}
        self._places: dict[int, tuple[Node, Tokens]] = {}
        self._stops: dict[Sequence, set[int]] = {}  # its start, and where it takes snapshots
        prefixes.on_evict.append(self._forget)

    def last_start(self, sequence: Sequence, match: Match, start: int) -> int:
        """The last place up to `start` that has a snapshot, or 0."""
        return next((place for place, _ in self._along(sequence, match, start)), 0)

    def allocate(self, sequence: Sequence, match: Match, start: int, missed: int) -> None:
        """`missed` more tokens were cached but had no snapshot: an earlier prompt forked there."""
        snapshots = [slot for _, slot in self._along(sequence, match, start)]
        for slot in snapshots:
            self.pool.acquire(slot)
        for slot in snapshots[1:]:  # more prompts share the earlier ones, so they are evicted last
            self.pool.release(slot)
        source = snapshots[0] if snapshots else self.pool.allocate()
        sequence.table.state_slots[sequence.index] = source, self.pool.allocate()
        self.forks.stop_waiting(sequence)
        self._stops[sequence] = {start, start + missed} if missed >= WORTH_SHARING else {start}

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Shorten a chunk so that it ends at its first fork."""
        if not sequence.uses_prefix_cache or start >= sequence.prompt_length:
            return end
        stops = self._stops[sequence]
        last = max(stop for stop in stops if stop <= start)
        fork = self.forks.first_from(sequence, max(start + 1, last + WORTH_SHARING))
        if fork is not None and fork <= end:
            stops.add(fork)
        return min([end, *(stop for stop in stops if stop > start)])

    def will_share(self, sequence: Sequence, start: int) -> bool:
        """Whether a running prompt is yet to give waiting ones a later place than `start`."""
        fork = self.forks.first_from(sequence, start + WORTH_SHARING)
        return fork is not None and sequence.computed < blocks_for(fork + 1) * BLOCK_TOKENS

    def swap(self, chunks: Chunks) -> None:
        """A step has written these sequences' state, which the next one is to read."""
        slots, indices = chunks.table.state_slots, chunks.indices
        slots[indices] = slots[indices, ::-1]
        for index in indices[chunks.is_in_prompt].tolist():  # what they read may be a snapshot
            self.pool.release(int(slots[index, 1]))
            slots[index, 1] = self.pool.allocate()

    def snapshot(self, sequence: Sequence, parent: Node) -> None:
        """Keep a sequence's state, if it has stopped at a fork."""
        if (end := sequence.computed) in self._stops[sequence]:
            tail = sequence.packed(end - end % BLOCK_TOKENS, end)
            slot = sequence.state_slots[0]
            if self._snapshots.setdefault(parent, {}).setdefault(tail, slot) == slot:
                self._places[slot] = parent, tail
                self.pool.mark_cached(slot)

    def free(self, sequence: Sequence) -> None:
        if self._stops.pop(sequence, None) is not None:
            for slot in sequence.state_slots:
                self.pool.release(slot)
        self.forks.remove(sequence)

    def _along(self, sequence: Sequence, match: Match, end: int) -> Iterator[tuple[int, int]]:
        """The place and slot of each snapshot of a prompt, from `end` backwards."""
        for first in range(end - end % BLOCK_TOKENS, -1, -BLOCK_TOKENS):
            if by_tail := self._snapshots.get(match.parent_at(first)):
                tokens = sequence.packed(first, min(end, first + BLOCK_TOKENS - 1))
                for size in range(len(tokens), -1, -TOKEN_BYTES):
                    if (slot := by_tail.get(tokens[:size])) is not None:
                        yield first + size // TOKEN_BYTES, slot

    def _drop(self, slot: int) -> None:
        parent, tail = self._places.pop(slot)
        del self._snapshots[parent][tail]
        if not self._snapshots[parent]:
            del self._snapshots[parent]
        self.pool.unmark_cached(slot)

    def _forget(self, node: Node) -> None:
        for slot in list(self._snapshots.get(node, {}).values()):
            self._drop(slot)
