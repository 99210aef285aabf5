"""The blocks of the layers with a sliding window, which a sequence frees as it passes them.

A prompt's window blocks stay with their nodes of the prefix tree until their own pool needs them.
So a cache hit reaches only as far as a place whose whole window is still there.
"""

from batchmill.kernels.interface import BLOCK_TOKENS, WINDOW_TILE
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.kv_cache.block_pool import BlockPool
from batchmill.worker.engine.kv_cache.prefix_cache import BLOCK_BYTES, Match, Node, PrefixCache
from batchmill.worker.engine.kv_cache.sizes import blocks_for, window_span
from batchmill.worker.engine.sequence import Sequence, integers

_FREED = 0  # any block may stand in a table for one that attention skips


class WindowBlocks:
    def __init__(self, blocks: int, window: int, prefixes: PrefixCache) -> None:
        self.pool = BlockPool(blocks, on_evict=lambda block: self._forget(self._nodes[block]))
        self._window = window
        self.span = window_span(window)
        self.pinned: list[int] = []
        self._cached: dict[Node, int] = {}
        self._nodes: dict[int, Node] = {}
        prefixes.on_evict.append(self._forget)

    @property
    def capacity(self) -> int | None:
        """The longest sequence that fits, if any is too long."""
        return self.pool.size * BLOCK_TOKENS if self.pool.size < self.span else None

    def last_start(self, match: Match, start: int) -> int:
        """The last place up to `start` from which a sequence can go on."""
        index = blocks_for(start) - 1
        while index >= self._first_block(start):
            if match.path[index] not in self._cached:
                start = index * BLOCK_TOKENS
            index -= 1
        return start

    def pin(self, match: Match, start: int) -> None:
        """Keep a waiting sequence's window. Running ones that have passed it would evict it."""
        nodes = match.path[self._first_block(start) : blocks_for(start)]
        if len(self.pinned) + len(nodes) <= self.pool.size // 2:
            for node in nodes:
                self.pool.acquire(self._cached[node])
                self.pinned.append(self._cached[node])

    def unpin(self) -> None:
        while self.pinned:
            self.pool.release(self.pinned.pop())

    def spare(self, sequence: Sequence, match: Match, start: int) -> int:
        """The blocks that would stay available after `allocate`, but for one to copy from."""
        shared = self._shared(match, start)
        revived = sum(not self.pool.references(block) for block in shared)
        return self.pool.available - revived - self._own(sequence, start)

    def allocate(self, sequence: Sequence, match: Match, start: int) -> None:
        shared, index = self._shared(match, start), start // BLOCK_TOKENS
        source = [self._cached[match.path[index]]] if start % BLOCK_TOKENS else []
        for block in (*shared, *source):
            self.pool.acquire(block)
        own = [self.pool.allocate() for _ in range(self._own(sequence, start))]
        sequence.window_start = self._first_block(start)
        sequence.window_blocks = integers([_FREED] * sequence.window_start + shared + own)
        sequence.window_copy = (source[0], own[0]) if source else None

    def extend(self, sequence: Sequence, end: int) -> int:
        """Cover the tokens up to `end`, as far as the pool allows. Returns the table's length."""
        while len(sequence.window_blocks) * BLOCK_TOKENS < end and self.pool.available:
            sequence.window_blocks.append(self.pool.allocate())
        return len(sequence.window_blocks)

    def cache(self, sequence: Sequence, index: int, node: Node) -> None:
        """Keep a sequence's block with its node. If that has the same bits already, keep one."""
        block = sequence.window_blocks[index]
        if node not in self._cached:
            self._cached[node], self._nodes[block] = block, node
            self.pool.mark_cached(block)
        elif len(node.tokens) == BLOCK_BYTES:
            sequence.window_blocks[index] = self._cached[node]
            self.pool.acquire(self._cached[node])
            self.pool.release(block)

    def slide(self, chunks: Chunks) -> None:
        """Free the blocks that each sequence's next token cannot see."""
        first_seen = chunks.ends + 1 - self._window
        passes_tile = first_seen % WINDOW_TILE < chunks.ends - chunks.starts
        for sequence, _, end in chunks[passes_tile | chunks.is_in_prompt]:
            self._finish_copy(sequence)
            while sequence.window_start < self._first_block(end):
                self.pool.release(sequence.window_blocks[sequence.window_start])
                sequence.window_blocks[sequence.window_start] = _FREED
                sequence.window_start += 1

    def free(self, sequence: Sequence) -> None:
        self._finish_copy(sequence)
        for block in reversed(sequence.window_blocks[sequence.window_start :]):
            self.pool.release(block)
        sequence.window_blocks, sequence.window_start = integers(), 0

    def _first_block(self, position: int) -> int:
        first_seen = max(position + 1 - self._window, 0)
        return first_seen // WINDOW_TILE * (WINDOW_TILE // BLOCK_TOKENS)

    def _shared(self, match: Match, start: int) -> list[int]:
        nodes = match.path[self._first_block(start) : start // BLOCK_TOKENS]
        return [self._cached[node] for node in nodes]

    def _own(self, sequence: Sequence, start: int) -> int:
        """A long prompt starts with one window's worth, and takes more for each larger chunk."""
        end = min(blocks_for(len(sequence.tokens)), self._first_block(start) + self.span)
        return end - start // BLOCK_TOKENS

    def _finish_copy(self, sequence: Sequence) -> None:
        if sequence.window_copy:
            self.pool.release(sequence.window_copy[0])
            sequence.window_copy = None

    def _forget(self, node: Node) -> None:
        if (block := self._cached.pop(node, None)) is not None:
            del self._nodes[block]
            self.pool.unmark_cached(block)
