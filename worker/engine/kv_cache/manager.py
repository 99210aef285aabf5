"""The cache manager: which blocks each sequence holds, and which it shares with a cached prefix.

It deals in block numbers, so one manager serves the tensors of every rank. Nothing else writes a
sequence's `blocks` or `pending_copy`.
"""

from collections.abc import Hashable

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.prefix_cache import Match, Node, PrefixCache
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.sequence import Sequence

_WORTH_WAITING_FOR = 4  # tokens that another sequence is about to compute


class CacheManager:
    def __init__(self, blocks: int) -> None:
        self.prefixes = PrefixCache(blocks)
        self.pool = self.prefixes.pool
        self.capacity = blocks * BLOCK_TOKENS
        self._paths: dict[Sequence, list[Node]] = {}  # a root, then its blocks in the prefix cache

    def match(self, sequence: Sequence) -> Match:
        prompt = sequence.request.prompt if sequence.uses_prefix_cache else []
        return self.prefixes.match(prompt, sequence.request.prompt_logprobs)

    def allocate(self, sequence: Sequence, match: Match, headroom: int) -> bool:
        """Give a sequence blocks for all its tokens, and count the cached ones as computed.

        If that would leave fewer than `headroom` blocks available, nothing changes.
        """
        # The token before the first one to score or sample is computed again, for its logits.
        cached = min(match.length, sequence.prompt_length - 1)
        if sequence.scores_prompt:
            cached = max(match.length - 1, 0)
        shared = match.path[: cached // BLOCK_TOKENS]
        own = blocks_for(len(sequence.tokens)) - len(shared)
        spare = self.pool.available - headroom - own
        spare -= sum(not self.pool.references(node.block) for node in shared)
        if spare < 0:
            return False

        self._paths[sequence] = [match.root, *shared]
        sequence.blocks = [node.block for node in shared]
        source = match.path[len(shared)].block if cached % BLOCK_TOKENS and spare else None
        for block in sequence.blocks if source is None else [*sequence.blocks, source]:
            self.pool.acquire(block)
        sequence.blocks += [self.pool.allocate() for _ in range(own)]
        if source is None:
            cached -= cached % BLOCK_TOKENS
        else:
            sequence.pending_copy = source, sequence.blocks[len(shared)]
        sequence.computed = cached
        if sequence.scores_prompt:
            logprobs = TokenLogprobs.joined(node.logprobs for node in match.path if node.logprobs)
            sequence.prompt_logprobs = logprobs[:cached]
        return True

    def append_block(self, sequence: Sequence) -> bool:
        """Give a sequence one more block, if any is available."""
        if has_room := self.pool.available > 0:
            sequence.blocks.append(self.pool.allocate())
        return has_room

    def cache_prompt(self, sequence: Sequence) -> None:
        """Put a sequence's newly computed prompt blocks into the prefix cache."""
        self._finish_copy(sequence)
        path, length = self._paths[sequence], sequence.prompt_length
        if not sequence.uses_prefix_cache or path[-1].is_evicted:
            return
        for start in range((len(path) - 1) * BLOCK_TOKENS, length, BLOCK_TOKENS):
            end = min(start + BLOCK_TOKENS, length)
            if end > sequence.computed:
                return
            index = start // BLOCK_TOKENS
            block = sequence.blocks[index]
            logprobs = None
            if sequence.scores_prompt:
                logprobs = sequence.prompt_logprobs[max(start - 1, 0) : end - 1]
            tokens = tuple(sequence.tokens[start:end])
            node = self.prefixes.add(path[-1], tokens, block, logprobs)
            path.append(node)
            if node.block != block and len(tokens) == BLOCK_TOKENS:  # the same bits: keep one
                self.pool.acquire(node.block)
                self.pool.release(block)
                sequence.blocks[index] = node.block

    def invalidate(self, sequence: Sequence) -> None:
        """Take every block that a faulty sequence read or wrote out of the prefix cache."""
        for node in self._paths.get(sequence, ()):
            self.prefixes.evict(node)

    def free(self, sequence: Sequence) -> None:
        self._finish_copy(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix outlives what follows it
            self.pool.release(block)
        self._paths.pop(sequence, None)
        sequence.blocks, sequence.computed = [], 0

    def _finish_copy(self, sequence: Sequence) -> None:
        if sequence.pending_copy:
            self.pool.release(sequence.pending_copy[0])
            sequence.pending_copy = None


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def uncached_prefix(sequence: Sequence, match: Match) -> Hashable | None:
    """A key for a prompt's next uncached tokens. Of two sequences that share it, one waits."""
    end = match.length + _WORTH_WAITING_FOR
    if end > sequence.prompt_length or not sequence.uses_prefix_cache:
        return None
    full_blocks = match.length // BLOCK_TOKENS
    parent = match.path[full_blocks - 1] if full_blocks else match.root
    return parent, tuple(sequence.tokens[full_blocks * BLOCK_TOKENS : end])
