"""Decides what each step computes.

A step spends one budget of tokens, job by job: first on a job's running sequences, oldest first,
then on its waiting ones. The job that got the fewest tokens in the last step goes first. When the
pool runs out, a job's newest sequence gives up its blocks and is computed again later.
Nothing counts as computed until `advance`, so a step that failed can simply be planned again.
After `launch`, the next step can be planned while that one still runs.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.prefix_cache import Match, PrefixCache
from batchmill.worker.engine.logprobs import TokenScores
from batchmill.worker.engine.scheduling.fairness import FairShares, slice_steps
from batchmill.worker.engine.scheduling.job_queue import Entry, JobQueue
from batchmill.worker.engine.sequence import Sequence

_WORTH_WAITING_FOR = 4  # tokens that another sequence is about to compute
_MOST_PASSED_OVER = 512  # of one job, in one step
_HEADROOM_BLOCKS = 2  # that admission leaves for each sequence to grow into
_REGROWTH = 1.001  # of `step_limit`, with each step: a shortage of memory may pass


class Chunk(NamedTuple):
    """A step computes the tokens from `start` up to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class _Plan:
    """A step that is being planned."""

    budget: int
    shares: FairShares
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    preempted: set[JobQueue] = field(default_factory=set)
    claims: set[Hashable] | None = None  # those of the running sequences, once they are needed

    def take(self, sequence: Sequence, start: int, end: int) -> None:
        self.chunks[sequence] = Chunk(sequence, start, end)
        self.budget -= end - start


class _InFlight(Exception):
    """The sequence to pre-empt is in a step that must be read first."""


class Scheduler:
    def __init__(self, blocks: int, token_budget: int, max_sequences: int) -> None:
        self.token_budget = token_budget
        self.step_limit = math.inf  # fewer tokens than the budget, while memory is short
        self.max_sequences = max_sequences
        self.prefixes = PrefixCache(blocks)
        self.pool = self.prefixes.pool
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}  # oldest first
        self._jobs: dict[str, JobQueue] = {}  # in the order in which the next step serves them

    def fits(self, sequence: Sequence) -> bool:
        """Whether the pool could hold it alone. One that does not fit must be removed."""
        return len(sequence.tokens) <= self.pool.size * BLOCK_TOKENS

    def add(self, sequence: Sequence) -> None:
        job = sequence.request.job
        if job not in self._jobs:
            self._jobs[job] = JobQueue()
        self._jobs[job].push(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free all that a sequence holds, wherever it is."""
        if job := self._jobs.get(sequence.request.job):
            job.waiting.discard(sequence)
            self._stop(job, sequence)
            if not (job.running or job.waiting):
                del self._jobs[sequence.request.job]

    def distrust(self, sequence: Sequence) -> None:
        """Take every block that a faulty sequence read or wrote out of the prefix cache."""
        for node in sequence.path:
            self.prefixes.forget(node)

    def schedule(self) -> list[Chunk]:
        budget = int(min(self.token_budget, self.step_limit))
        self.step_limit *= _REGROWTH
        if not (jobs := list(self._jobs.values())):
            return []
        plan = _Plan(budget, FairShares(jobs, self.max_sequences, self.pool.size))
        try:
            if len(jobs) == 1:
                self._continue(jobs[0], plan)
                self._admit(jobs[0], plan, by_right=False)
            else:
                self._share(jobs, plan)
        except _InFlight:
            return []
        # Sharers of blocks become neighbours.
        return sorted(plan.chunks.values(), key=lambda chunk: chunk.sequence.blocks)

    def launch(self, chunks: list[Chunk]) -> None:
        """Record that a step is under way. Its chunks must `advance` before another is launched."""
        for sequence, start, end in chunks:
            sequence.in_flight = end - start
            goes_on = sequence.output_length + 1 < sequence.request.max_tokens
            sequence.promised = goes_on and end == len(sequence.tokens)

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk was computed, with its prompt scores."""
        sequence = chunk.sequence
        sequence.computed, sequence.in_flight, sequence.promised = chunk.end, 0, False
        if chunk.start < sequence.prompt_length:
            self._drop_copy_source(sequence)
            self._publish(sequence)

    def _share(self, jobs: list[JobQueue], plan: _Plan) -> None:
        """Give each job up to its share, and then what is left to those that want more."""
        has_room_for_all = True
        starved: list[JobQueue] = []  # the room that comes free is kept for these
        is_overdue = False  # until then, jobs that run nothing may overtake them
        for job in jobs:
            self._continue(job, plan)
            if is_overdue or (starved and job.running):
                continue
            if stuck := self._admit(job, plan, by_right=True):
                has_room_for_all = False
                if not job.running:
                    starved.append(job)
                    job.starved_steps += 1
                    is_full = len(self.running) >= self.max_sequences
                    # Holding other jobs back gains nothing until the time slices have run out.
                    longest = max([len(stuck.tokens), *(s.started_with for s in self.running)])
                    is_overdue = is_full or job.starved_steps > slice_steps(longest)
        if has_room_for_all:
            for job in sorted(jobs, key=lambda job: len(job.running)):
                if self._admit(job, plan, by_right=False):
                    break
        self._reorder(plan)

    def _reorder(self, plan: _Plan) -> None:
        tokens: Counter[str] = Counter()
        for sequence, start, end in plan.chunks.values():
            tokens[sequence.request.job] += end - start

        def turn(name: str) -> tuple[bool, int]:
            job = self._jobs[name]
            return job in plan.preempted and not job.running, tokens[name]

        self._jobs = {name: self._jobs[name] for name in sorted(self._jobs, key=turn)}

    def _continue(self, job: JobQueue, plan: _Plan) -> None:
        for sequence in list(job.running):
            start = sequence.computed + sequence.in_flight
            end = min(len(sequence.tokens) + sequence.promised, start + plan.budget)
            if start == end or sequence not in job.running:
                continue
            if end <= len(sequence.blocks) * BLOCK_TOKENS or self._grow(sequence, plan):
                plan.take(sequence, start, end)

    def _grow(self, sequence: Sequence, plan: _Plan) -> bool:
        """Find a sequence one more block, unless it is pre-empted itself."""
        while not self.pool.available:
            victim = plan.shares.victim_for_growth() or next(reversed(self.running))
            self._preempt(victim, plan)
            if victim is sequence:
                return False
        sequence.blocks.append(self.pool.allocate())
        return True

    def _preempt(self, sequence: Sequence, plan: _Plan) -> None:
        if sequence.in_flight:
            raise _InFlight
        job = self._jobs[sequence.request.job]
        self._stop(job, sequence)
        job.push(sequence)
        self.preemptions += 1
        if chunk := plan.chunks.pop(sequence, None):
            plan.budget += chunk.end - chunk.start
        plan.preempted.add(job)
        plan.shares.note_preemption(job)
        plan.claims = None

    def _admit(self, job: JobQueue, plan: _Plan, by_right: bool) -> Sequence | None:
        """Start a job's waiting sequences. Returns the one that found no room, if any did.

        `by_right` stops at the job's share, and pre-empts other jobs to reach it.
        """
        if not job.waiting or not plan.budget or (job in plan.preempted and plan.chunks):
            return None
        headroom = sum(map(_headroom, self.running))
        passed_over: list[Entry] = []
        try:
            while plan.budget and len(passed_over) < _MOST_PASSED_OVER:
                if by_right and not plan.shares.is_below_share(job):
                    break
                if not by_right and len(self.running) >= self.max_sequences:
                    break
                if not (entry := job.pop()):
                    break
                passed_over.append(entry)
                sequence = entry[-1]
                match = self._match(sequence)
                claim = _claim(sequence, match)
                if claim is not None and claim in self._claims(plan):
                    continue
                while not self._start(job, sequence, match, headroom):
                    if not (by_right and (victim := self._victim(job, sequence, match, plan))):
                        return sequence
                    headroom -= _headroom(victim)
                    self._preempt(victim, plan)
                passed_over.pop()
                self._claims(plan).add(claim)
                plan.shares.note_start(job, sequence)
                headroom += _headroom(sequence)
                end = min(len(sequence.tokens), sequence.computed + plan.budget)
                plan.take(sequence, sequence.computed, end)
        finally:
            job.put_back(passed_over)
        return None

    def _victim(
        self, job: JobQueue, sequence: Sequence, match: Match, plan: _Plan
    ) -> Sequence | None:
        if len(self.running) >= self.max_sequences:
            return plan.shares.victim_for_place(job)
        blocks = _blocks_for(len(sequence.tokens)) - match.length // BLOCK_TOKENS
        return plan.shares.victim_for_blocks(job, blocks)

    def _claims(self, plan: _Plan) -> set[Hashable]:
        if plan.claims is None:
            prefilling = (s for s in self.running if s.computed < s.prompt_length)
            plan.claims = {_claim(sequence, self._match(sequence)) for sequence in prefilling}
        return plan.claims

    def _match(self, sequence: Sequence) -> Match:
        prompt = sequence.request.prompt if sequence.trusts_cache else []
        return self.prefixes.match(prompt, sequence.request.prompt_logprobs)

    def _start(self, job: JobQueue, sequence: Sequence, match: Match, headroom: int) -> bool:
        """Give a sequence blocks for all its tokens. If there is no room, change nothing."""
        if len(self.running) >= self.max_sequences:
            return False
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

        sequence.computed, sequence.started_with = known, len(sequence.tokens)
        if sequence.scores_prompt:
            cached = TokenScores.joined(node.scores for node in match.path if node.scores)
            sequence.prompt_scores = cached[:known]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = known
        job.waiting.remove(sequence)
        job.running[sequence] = self.running[sequence] = None
        job.starved_steps = 0
        return True

    def _stop(self, job: JobQueue, sequence: Sequence) -> None:
        job.running.pop(sequence, None)
        self.running.pop(sequence, None)
        self._drop_copy_source(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix outlives what follows it
            self.pool.release(block)
        sequence.blocks, sequence.path, sequence.computed = [], [], 0
        sequence.in_flight, sequence.promised = 0, False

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
            scores = None
            if sequence.scores_prompt:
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
    longest = sequence.prompt_length + max(sequence.request.max_tokens - 1, 0)
    return min(_blocks_for(longest) - len(sequence.blocks), _HEADROOM_BLOCKS)


def _claim(sequence: Sequence, match: Match) -> Hashable | None:
    """Names the next uncached prompt tokens. Of two sequences with one claim, the second waits."""
    end = match.length + _WORTH_WAITING_FOR
    if end > sequence.prompt_length or not sequence.trusts_cache:
        return None
    full_blocks = match.length // BLOCK_TOKENS
    parent = match.path[full_blocks - 1] if full_blocks else match.root
    return parent, tuple(sequence.tokens[full_blocks * BLOCK_TOKENS : end])
