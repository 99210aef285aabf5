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

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.kv_cache.manager import CacheManager, Hit
from batchmill.worker.engine.kv_cache.sizes import blocks_for
from batchmill.worker.engine.scheduling.fairness import FairShares, slice_steps
from batchmill.worker.engine.scheduling.job_queue import Entry, JobQueue
from batchmill.worker.engine.sequence import Chunk, Sequence

_MAX_SKIPPED = 512  # of one job, in one step
_HEADROOM_BLOCKS = 2  # that admission leaves for each sequence to grow into
_REGROWTH = 1.001  # of `step_limit`, with each step: a shortage of memory may pass


@dataclass(slots=True)
class _Plan:
    """A step that is being planned."""

    budget: int
    shares: FairShares
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    preempted: set[JobQueue] = field(default_factory=set)
    prefilling: set[Hashable] | None = None  # each running prompt's `coming_prefix`, once needed

    def take(self, sequence: Sequence, start: int, end: int) -> None:
        self.chunks[sequence] = Chunk(sequence, start, end)
        self.budget -= end - start


class _InFlight(Exception):
    """The sequence to pre-empt is in a step that must be read first."""


class Scheduler:
    def __init__(self, cache: CacheManager, token_budget: int, max_sequences: int) -> None:
        self.token_budget = token_budget
        self.step_limit = math.inf  # fewer tokens than the budget, while memory is short
        self.max_sequences = max_sequences
        if cache.slots:
            self.max_sequences = min(max_sequences, cache.slots.max_sequences)
        self.cache = cache
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}  # oldest first
        self._jobs: dict[str, JobQueue] = {}  # in the order in which the next step serves them

    def add(self, sequence: Sequence) -> None:
        self._jobs.setdefault(sequence.request.job, JobQueue()).push(sequence)
        self.cache.expect(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free all that a sequence holds, wherever it is."""
        if job := self._jobs.get(sequence.request.job):
            job.waiting.discard(sequence)
            self._stop(job, sequence)
            if not (job.running or job.waiting):
                del self._jobs[sequence.request.job]
                self.cache.pin([])

    def schedule(self) -> list[Chunk]:
        budget = int(min(self.token_budget, self.step_limit))
        self.step_limit *= _REGROWTH
        if not (jobs := list(self._jobs.values())):
            return []
        self.cache.pin(filter(None, map(JobQueue.peek, jobs)))
        plan = _Plan(budget, FairShares(jobs, self.max_sequences, self.cache))
        try:
            if len(jobs) == 1:
                self._continue(jobs[0], plan)
                self._admit(jobs[0], plan, within_share=False)
            else:
                self._share(jobs, plan)
        except _InFlight:
            return []
        # Sequences with a shared prefix become adjacent, so that attention reads it once.
        return sorted(plan.chunks.values(), key=lambda chunk: chunk.sequence.blocks)

    def launch(self, chunks: list[Chunk]) -> None:
        """Record that a step is under way. Its chunks must `advance` before another is launched."""
        for sequence, start, end in chunks:
            self.cache.commit(sequence)
            sequence.in_flight = end - start
            goes_on = sequence.output_length + 1 < sequence.request.max_tokens
            sequence.has_placeholder = goes_on and end == len(sequence.tokens)

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk was computed, with its prompt logprobs."""
        sequence = chunk.sequence
        if not sequence.in_flight:
            self.cache.commit(sequence)
        sequence.computed, sequence.in_flight, sequence.has_placeholder = chunk.end, 0, False
        self.cache.advance(sequence, chunk.start)

    def _share(self, jobs: list[JobQueue], plan: _Plan) -> None:
        """Give each job up to its share, and then what is left to those that want more."""
        has_room_for_all = True
        starved: list[JobQueue] = []  # the room that comes free is kept for these
        is_overdue = False  # until then, jobs that run nothing may overtake them
        for job in jobs:
            self._continue(job, plan)
            if is_overdue or (starved and job.running):
                continue
            if stuck := self._admit(job, plan, within_share=True):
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
                if self._admit(job, plan, within_share=False):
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
            end = min(len(sequence.tokens) + sequence.has_placeholder, start + plan.budget)
            if start == end or sequence not in job.running:
                continue
            if end - start > 1:
                end = self.cache.chunk_end(sequence, start, end)
            if end <= sequence.room or (end := self._grow(sequence, start, end, plan)) > start:
                plan.take(sequence, start, end)

    def _grow(self, sequence: Sequence, start: int, end: int, plan: _Plan) -> int:
        """Find room for some of a chunk. Returns its end, or `start` if it is pre-empted itself."""
        while (reached := self.cache.extend(sequence, end)) == start:
            if len(self.running) == 1 and self.cache.windows and self.cache.windows.pinned:
                self.cache.pin([])
                continue
            victim = plan.shares.victim_for_growth() or next(reversed(self.running))
            self._preempt(victim, plan)
            if victim is sequence:
                break
        return reached

    def _preempt(self, sequence: Sequence, plan: _Plan) -> None:
        if sequence.in_flight:
            raise _InFlight
        job = self._jobs[sequence.request.job]
        self._stop(job, sequence)
        job.push(sequence)
        self.cache.expect(sequence)
        self.preemptions += 1
        if chunk := plan.chunks.pop(sequence, None):
            plan.budget += chunk.end - chunk.start
        plan.preempted.add(job)
        plan.shares.note_preemption(job)
        plan.prefilling = None

    def _admit(self, job: JobQueue, plan: _Plan, within_share: bool) -> Sequence | None:
        """Start a job's waiting sequences. Returns the one that found no room, if any did.

        `within_share` stops at the job's share, and pre-empts other jobs to reach it.
        """
        if not job.waiting or not plan.budget or (job in plan.preempted and plan.chunks):
            return None
        headroom = sum(map(_headroom, self.running))
        skipped: list[Entry] = []
        try:
            while plan.budget and len(skipped) < _MAX_SKIPPED:
                if within_share and not plan.shares.is_below_share(job):
                    break
                if not within_share and len(self.running) >= self.max_sequences:
                    break
                if self.cache.slots and skipped and self._is_booked(len(skipped)):
                    break
                if not (entry := job.pop()):
                    break
                skipped.append(entry)
                sequence = entry[-1]
                hit = self.cache.match(sequence)
                prefix = self.cache.awaited_prefix(sequence, hit)
                if prefix is not None and prefix in self._prefilling(plan):
                    continue
                while not self._start(job, sequence, hit, headroom):
                    if not (within_share and (victim := self._victim(job, sequence, hit, plan))):
                        return sequence
                    headroom -= _headroom(victim)
                    self._preempt(victim, plan)
                skipped.pop()
                self._prefilling(plan).add(prefix)
                plan.shares.note_start(job, sequence)
                headroom += _headroom(sequence)
                end = min(len(sequence.tokens), sequence.computed + plan.budget)
                end = self.cache.chunk_end(sequence, sequence.computed, end)
                plan.take(sequence, sequence.computed, self.cache.extend(sequence, end))
        finally:
            job.put_back(skipped)
        return None

    def _is_booked(self, awaiting: int) -> bool:
        """Sequences that await a snapshot keep their places, or it could be evicted unused."""
        return len(self.running) + awaiting >= self.max_sequences

    def _victim(self, job: JobQueue, sequence: Sequence, hit: Hit, plan: _Plan) -> Sequence | None:
        if len(self.running) >= self.max_sequences:
            return plan.shares.victim_for_place(job)
        blocks = blocks_for(len(sequence.tokens)) - hit.start // BLOCK_TOKENS
        return plan.shares.victim_for_blocks(job, blocks)

    def _prefilling(self, plan: _Plan) -> set[Hashable]:
        if plan.prefilling is None:
            sequences = (s for s in self.running if s.computed < s.prompt_length)
            plan.prefilling = set(map(self.cache.coming_prefix, sequences))
        return plan.prefilling

    def _start(self, job: JobQueue, sequence: Sequence, hit: Hit, headroom: int) -> bool:
        """Run a waiting sequence, if the batch and the cache have room for it."""
        if not self.running:  # a lone sequence may need the whole cache
            self.cache.pin([])
        is_full = len(self.running) >= self.max_sequences
        if is_full or not self.cache.allocate(sequence, hit, headroom):
            return False
        sequence.started_with = len(sequence.tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        job.waiting.remove(sequence)
        job.running[sequence] = self.running[sequence] = None
        job.starved_steps = 0
        return True

    def _stop(self, job: JobQueue, sequence: Sequence) -> None:
        job.running.pop(sequence, None)
        self.running.pop(sequence, None)
        self.cache.free(sequence)
        sequence.in_flight, sequence.has_placeholder = 0, False


def _headroom(sequence: Sequence) -> int:
    longest = sequence.prompt_length + max(sequence.request.max_tokens - 1, 0)
    return min(blocks_for(longest) - len(sequence.blocks), _HEADROOM_BLOCKS)
