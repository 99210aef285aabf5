"""The cache manager: which blocks and slots each sequence holds, and which it shares.

It deals in their numbers, so one manager serves the tensors of every rank. Nothing outside this
package writes those fields of a sequence.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.kv_cache.prefix_cache import Match, Node, PrefixCache
from batchmill.worker.engine.kv_cache.sizes import CacheSizes, blocks_for
from batchmill.worker.engine.kv_cache.snapshots import WORTH_SHARING, RecurrentSlots
from batchmill.worker.engine.kv_cache.windows import WindowBlocks
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.sequence import Sequence, integers


class Hit(NamedTuple):
    """A sequence can go on from `start`. `missed` more tokens lack a snapshot, or their window."""

    match: Match
    start: int
    missed: int


class Headroom(NamedTuple):
    """What must stay available of each pool."""

    blocks: int = 0
    window_blocks: int = 0


class CacheManager:
    def __init__(self, sizes: CacheSizes) -> None:
        blocks, window_blocks, slots, window = sizes
        self.prefixes = PrefixCache(blocks)
        self.pool = self.prefixes.pool
        self.windows = WindowBlocks(window_blocks, window, self.prefixes) if window else None
        self.slots = RecurrentSlots(slots, self.prefixes) if slots else None
        self.capacity = blocks * BLOCK_TOKENS  # of one sequence
        if self.windows and self.windows.capacity:
            self.capacity = min(self.capacity, self.windows.capacity)
        self._paths: dict[Sequence, list[Node]] = {}  # a root, then its blocks in the prefix cache

    @property
    def available(self) -> int:
        """The blocks that the fuller pool has left."""
        return min(self.pool.available, (self.windows or self).pool.available)

    def expect(self, sequence: Sequence) -> None:
        """Note that a sequence waits, so that those before it take the snapshots that it needs."""
        if self.slots:
            self.slots.forks.add(sequence)

    def match(self, sequence: Sequence) -> Hit:
        prompt = sequence.packed(0, sequence.prompt_length) if sequence.uses_prefix_cache else b""
        match = self.prefixes.match(prompt, sequence.request.prompt_scoring)
        # The token before the first one to score or sample is computed again, for its logits.
        latest = min(match.length, sequence.prompt_length - 1)
        if sequence.scores_prompt:
            latest = max(match.length - 1, 0)
        latest = min(latest, sequence.candidates_start)
        start = self._last_start(sequence, match, latest)
        return Hit(match, start, latest - start)

    def pin(self, upcoming: Iterable[Sequence]) -> None:
        """Keep the cached windows of these waiting sequences, and no longer those of others."""
        if self.windows:
            self.windows.unpin()
            for match, start, _ in map(self.match, upcoming):
                self.windows.pin(match, start)

    def allocate(self, sequence: Sequence, hit: Hit, headroom: Headroom) -> bool:
        """Give a sequence room to run, and count its cached tokens as computed.

        If that would leave less than `headroom`, nothing changes.
        """
        match, start, missed = hit
        shared = match.path[: start // BLOCK_TOKENS]
        own = blocks_for(len(sequence.tokens)) - len(shared)
        revived = sum(not self.pool.references(node.block) for node in shared)
        spare = self.pool.available - own - revived - headroom.blocks
        if self.windows:
            spare = min(spare, self.windows.spare(sequence, match, start) - headroom.window_blocks)
        if spare < 0:
            return False
        if start % BLOCK_TOKENS and not spare:  # no room to hold the block to copy from
            earlier = self._last_start(sequence, match, start - start % BLOCK_TOKENS)
            return self.allocate(sequence, Hit(match, earlier, missed + start - earlier), headroom)

        self._paths[sequence] = [match.root, *shared]
        sequence.blocks = integers([node.block for node in shared])
        source = [match.path[len(shared)].block] if start % BLOCK_TOKENS else []
        for block in (*sequence.blocks, *source):
            self.pool.acquire(block)
        if self.windows:
            self.windows.allocate(sequence, match, start)
        if self.slots:
            self.slots.allocate(sequence, match, start, missed)
        sequence.blocks.extend([self.pool.allocate() for _ in range(own)])
        sequence.pending_copy = (source[0], sequence.blocks[len(shared)]) if source else None
        sequence.table.computed[sequence.index] = start
        sequence.table.shared_blocks[sequence.index] = len(shared) - revived
        if sequence.scores_prompt:
            logprobs = TokenLogprobs.joined(node.logprobs for node in match.path if node.logprobs)
            sequence.prompt_logprobs = logprobs[:start]
        sequence.candidate_logprobs.clear()  # a start never skips a position with candidates
        return True

    def extend(self, sequence: Sequence, end: int) -> int:
        """Give a sequence blocks for its tokens up to `end`. Returns how far there was room."""
        while len(sequence.blocks) * BLOCK_TOKENS < end and self.pool.available:
            sequence.blocks.append(self.pool.allocate())
        blocks = len(sequence.blocks)
        if self.windows:
            blocks = min(blocks, self.windows.extend(sequence, end))
        sequence.table.room[sequence.index] = room = blocks * BLOCK_TOKENS
        return min(end, room)

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        return self.slots.chunk_end(sequence, start, end) if self.slots else end

    def commit(self, chunks: Chunks) -> None:
        """Record that a step is under way, and will not be run again."""
        if self.slots:
            self.slots.swap(chunks)

    def advance(self, chunks: Chunks) -> None:
        """Record that these chunks' tokens are in the cache."""
        for sequence, _, end in chunks[chunks.is_in_prompt]:
            self._cache_prompt(sequence, end)
        if self.windows:
            self.windows.slide(chunks)

    def awaited_prefix(self, sequence: Sequence, hit: Hit) -> Hashable | None:
        """A key for a prompt's next uncached tokens. Of two sequences that share it, one waits."""
        known = hit.match.length - hit.missed
        if known + WORTH_SHARING > sequence.prompt_length or not sequence.uses_prefix_cache:
            return None
        tokens = sequence.packed(known - known % BLOCK_TOKENS, known + WORTH_SHARING)
        return hit.match.parent_at(known), tokens

    def coming_prefix(self, sequence: Sequence) -> Hashable | None:
        """The `awaited_prefix` that a running prompt is about to cache."""
        hit = self.match(sequence)
        if self.slots and not self.slots.will_share(sequence, hit.start):
            return None
        return self.awaited_prefix(sequence, hit)

    def invalidate(self, sequence: Sequence) -> None:
        """Take all that a faulty sequence read or wrote out of the prefix cache."""
        for node in self._paths.get(sequence, ()):
            self.prefixes.evict(node)

    def free(self, sequence: Sequence) -> None:
        self._finish_copy(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix outlives what follows it
            self.pool.release(block)
        for kind in (self.windows, self.slots):
            if kind:
                kind.free(sequence)
        self._paths.pop(sequence, None)
        sequence.blocks = integers()
        table, index = sequence.table, sequence.index
        table.computed[index] = table.room[index] = table.shared_blocks[index] = 0

    def _last_start(self, sequence: Sequence, match: Match, start: int) -> int:
        """The last place up to `start` for which every kind of state is cached."""
        while True:
            if self.slots:
                start = self.slots.last_start(sequence, match, start)
            earlier = self.windows.last_start(match, start) if self.windows else start
            if earlier == start:
                return start
            start = earlier

    def _cache_prompt(self, sequence: Sequence, computed: int) -> None:
        self._finish_copy(sequence)
        path, length = self._paths[sequence], sequence.prompt_length
        if not sequence.uses_prefix_cache or path[-1].is_evicted:
            return
        for start in range((len(path) - 1) * BLOCK_TOKENS, length, BLOCK_TOKENS):
            end = min(start + BLOCK_TOKENS, length)
            if end > computed:
                break
            index = start // BLOCK_TOKENS
            block = sequence.blocks[index]
            logprobs = None
            if sequence.scores_prompt:
                logprobs = sequence.prompt_logprobs[max(start - 1, 0) : end - 1]
            node = self.prefixes.add(path[-1], sequence.packed(start, end), block, logprobs)
            path.append(node)
            if node.block != block and end - start == BLOCK_TOKENS:  # the same bits: keep one
                self.pool.acquire(node.block)
                self.pool.release(block)
                sequence.blocks[index] = node.block
            if self.windows:
                self.windows.cache(sequence, index, node)
        if self.slots and computed < length:
            self.slots.snapshot(sequence, path[computed // BLOCK_TOKENS])

    def _finish_copy(self, sequence: Sequence) -> None:
        if sequence.pending_copy:
            self.pool.release(sequence.pending_copy[0])
            sequence.pending_copy = None
