"""Decides what each step computes.

A step spends one budget of tokens: first on the running sequences, oldest first, then on waiting
ones. When the pool runs out, the newest sequence gives up its blocks and is computed again later.
Nothing counts as computed until `advance`, so a step that failed can simply be planned again.
After `launch`, the next step can be planned while that one still runs.
"""

import heapq
import math
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.prefixes import Match, PrefixCache
from batchmill.worker.engine.sequence import Sequence

# Arrivals are sorted by prefix. Within a window of them the long ones start first, so that the
# batch stays full to the end, while sharers of a prefix still run close together.
_ARRIVAL_WINDOW = 256
_WORTH_WAITING_FOR = 4  # tokens that another sequence is about to compute
_MOST_PASSED_OVER = 512  # in one step
_HEADROOM_BLOCKS = 2  # that admission leaves for each sequence to grow into
_REGROWTH = 1.001  # of `step_limit`, with each step: a shortage of memory may pass


class Chunk(NamedTuple):
    """A step computes the tokens from `start` up to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, blocks: int, token_budget: int, max_sequences: int) -> None:
        self.token_budget = token_budget
        self.step_limit = math.inf  # fewer tokens than the budget, while memory is short
        self.max_sequences = max_sequences
        self.prefixes = PrefixCache(blocks)
        self.pool = self.prefixes.pool
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}  # oldest first
        self._waiting: set[Sequence] = set()
        self._queue: list[tuple[int, int, int, Sequence]] = []  # a heap; may hold removed ones
        self._arrivals = count()

    def fits(self, sequence: Sequence) -> bool:
        """Whether the pool could hold it alone. One that does not fit must be removed."""
        return len(sequence.tokens) <= self.pool.size * BLOCK_TOKENS

    def add(self, sequence: Sequence) -> None:
        arrival = next(self._arrivals)
        window = -1 if sequence.cached_tokens is not None else arrival // _ARRIVAL_WINDOW
        heapq.heappush(self._queue, (window, -sequence.generation.max_tokens, arrival, sequence))
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free all that a sequence holds, wherever it is."""
        self._waiting.discard(sequence)
        self.running.pop(sequence, None)
        self._drop_copy_source(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix outlives what follows it
            self.pool.release(block)
        sequence.blocks, sequence.path, sequence.computed = [], [], 0
        sequence.in_flight, sequence.promised = 0, False

    def distrust(self, sequence: Sequence) -> None:
        """Take every block that a faulty sequence read or wrote out of the prefix cache."""
        for node in sequence.path:
            self.prefixes.forget(node)

    def schedule(self) -> list[Chunk]:
        preemptions = self.preemptions
        chunks = []
        budget = int(min(self.token_budget, self.step_limit))
        self.step_limit *= _REGROWTH
        for sequence in list(self.running):
            start = sequence.computed + sequence.in_flight
            end = min(len(sequence.tokens) + sequence.promised, start + budget)
            if start == end or sequence not in self.running:
                continue
            if end <= len(sequence.blocks) * BLOCK_TOKENS or self._grow(sequence):
                chunks.append(Chunk(sequence, start, end))
                budget -= end - start
            elif sequence in self.running:
                return []  # the step in flight must be read first
        if self._queue and budget and (preemptions == self.preemptions or not chunks):
            chunks += self._admit(budget)
        chunks.sort(key=lambda chunk: chunk.sequence.blocks)  # sharers of blocks become neighbours
        return chunks

    def launch(self, chunks: list[Chunk]) -> None:
        """Record that a step is under way. Its chunks must `advance` before another is launched."""
        for sequence, start, end in chunks:
            sequence.in_flight = end - start
            goes_on = sequence.output_length + 1 < sequence.generation.max_tokens
            sequence.promised = goes_on and end == len(sequence.tokens)

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk was computed, with its prompt scores."""
        sequence = chunk.sequence
        sequence.computed, sequence.in_flight, sequence.promised = chunk.end, 0, False
        if chunk.start < sequence.prompt_length:
            self._drop_copy_source(sequence)
            self._publish(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Find a sequence one more block. One that is in flight is never pre-empted."""
        while not self.pool.available:
            newest = next(reversed(self.running))
            if newest.in_flight:
                return False
            self.remove(newest)
            self.add(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        sequence.blocks.append(self.pool.allocate())
        return True

    def _admit(self, budget: int) -> list[Chunk]:
        chunks = []
        passed_over: list[tuple[int, int, int, Sequence]] = []
        headroom = sum(map(_headroom, self.running))
        claims = {_claim(s, self._match(s)) for s in self.running if s.computed < s.prompt_length}
        while (
            self._queue
            and budget
            and len(self.running) < self.max_sequences
            and len(passed_over) < _MOST_PASSED_OVER
        ):
            entry = heapq.heappop(self._queue)
            sequence = entry[-1]
            if sequence not in self._waiting:
                continue
            match = self._match(sequence)
            claim = _claim(sequence, match)
            if claim is not None and claim in claims:
                passed_over.append(entry)
                continue
            if not self._start(sequence, match, headroom):
                passed_over.append(entry)
                break
            claims.add(claim)
            headroom += _headroom(sequence)
            end = min(len(sequence.tokens), sequence.computed + budget)
            chunks.append(Chunk(sequence, sequence.computed, end))
            budget -= end - sequence.computed
        for entry in passed_over:
            heapq.heappush(self._queue, entry)
        return chunks

    def _match(self, sequence: Sequence) -> Match:
        prompt = sequence.generation.prompt if sequence.trusts_cache else []
        return self.prefixes.match(prompt, sequence.generation.prompt_logprobs)

    def _start(self, sequence: Sequence, match: Match, headroom: int) -> bool:
        """Give a sequence blocks for all its tokens. If the pool is short, change nothing."""
        # The token before the first one to score or choose is computed again, for its logits.
        known = min(match.length, sequence.prompt_length - 1)
        if sequence.scores_prompt:
            known = max(match.length - 1, 0)
        shared = match.path[: known // BLOCK_TOKENS]
        own = _blocks_for(len(sequence.tokens)) - len(shared)
        spare = self.pool.available - headroom - own
        spare -= sum(not self.pool.references(node.block) for node in shared)
        if spare < 0:
            return False

        sequence.path = [match.root, *shared]
        sequence.blocks = [node.block for node in shared]
        for block in sequence.blocks:
            self.pool.hold(block)
        if known % BLOCK_TOKENS and spare:
            sequence.copy_from = match.path[len(shared)].block
            self.pool.hold(sequence.copy_from)
        else:
            known -= known % BLOCK_TOKENS
        sequence.blocks += [self.pool.allocate() for _ in range(own)]

        sequence.computed = known
        sequence.prompt_scores = [score for node in match.path for score in node.scores][:known]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = known
        self._waiting.remove(sequence)
        self.running[sequence] = None
        return True

    def _publish(self, sequence: Sequence) -> None:
        """Put newly computed prompt blocks into the prefix cache."""
        if not sequence.trusts_cache or sequence.path[-1].forgotten:
            return
        for start in range(
            (len(sequence.path) - 1) * BLOCK_TOKENS, sequence.prompt_length, BLOCK_TOKENS
        ):
            end = min(start + BLOCK_TOKENS, sequence.prompt_length)
            if end > sequence.computed:
                return
            index = start // BLOCK_TOKENS
            block = sequence.blocks[index]
            scores = sequence.prompt_scores[max(start - 1, 0) : end - 1]
            tokens = tuple(sequence.tokens[start:end])
            node = self.prefixes.add(sequence.path[-1], tokens, block, scores)
            sequence.path.append(node)
            if node.block != block and len(tokens) == BLOCK_TOKENS:  # the same bits: keep one
                self.pool.hold(node.block)
                self.pool.release(block)
                sequence.blocks[index] = node.block

    def _drop_copy_source(self, sequence: Sequence) -> None:
        if sequence.copy_from is not None:
            self.pool.release(sequence.copy_from)
            sequence.copy_from = None


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def _headroom(sequence: Sequence) -> int:
    longest = sequence.prompt_length + max(sequence.generation.max_tokens - 1, 0)
    return min(_blocks_for(longest) - len(sequence.blocks), _HEADROOM_BLOCKS)


def _claim(sequence: Sequence, match: Match) -> Hashable | None:
    """Names the next uncached prompt tokens. Of two sequences with one claim, the second waits."""
    end = match.length + _WORTH_WAITING_FOR
    if end > sequence.prompt_length or not sequence.trusts_cache:
        return None
    full_blocks = match.length // BLOCK_TOKENS
    parent = match.path[full_blocks - 1] if full_blocks else match.root
    return parent, tuple(sequence.tokens[full_blocks * BLOCK_TOKENS : end])
