"""Decides what each step computes.

A step spends one budget of tokens, job by job: first on a job's decoding sequences, then on its
running prompts, then on its waiting ones. The job that got the fewest tokens for its share in the
last step goes first. A sequence starts only if the blocks are expected to last until its end. When
they run out all the same, a job's newest sequence gives up its blocks and is computed again later.
Nothing counts as computed until `advance`, so a step that failed can simply be planned again.
After `launch`, the next step can be planned while that one still runs.
"""

import math
from collections.abc import Hashable
from itertools import count

import numpy as np

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.kv_cache.manager import CacheManager, Headroom, Hit
from batchmill.worker.engine.kv_cache.sizes import blocks_for
from batchmill.worker.engine.scheduling.fairness import FairShares, slice_steps
from batchmill.worker.engine.scheduling.forecast import peak_growth
from batchmill.worker.engine.scheduling.job_queue import Entry, JobQueue
from batchmill.worker.engine.scheduling.pacing import steps_between_starts
from batchmill.worker.engine.scheduling.plan import Plan
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices, SequenceTable

_MAX_SKIPPED = 512  # of one job, in one step
_REGROWTH = 1.001  # of `step_limit`, with each step: a shortage of memory may pass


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
        self.table = SequenceTable()
        self.running: dict[Sequence, int] = {}  # oldest first, each with its index
        self._jobs: dict[str, JobQueue] = {}  # in the order in which the next step serves them
        self._runs = count(1)

    def add(self, sequence: Sequence) -> None:
        if (name := sequence.request.job) not in self._jobs:
            self._jobs[name] = JobQueue(sequence.request.share)
        self._jobs[name].push(sequence)
        self.cache.expect(sequence)

    def remove(self, sequence: Sequence, is_answered: bool = False) -> None:
        """Free all that a sequence holds, wherever it is."""
        if job := self._jobs.get(sequence.request.job):
            if is_answered:
                job.answer_lengths.note_answer(sequence)
            job.discard(sequence)
            self._stop(job, sequence)
            if not (job.running or job.waiting):
                del self._jobs[sequence.request.job]
                self.cache.pin([])

    def schedule(self) -> Chunks:
        budget = int(min(self.token_budget, self.step_limit))
        self.step_limit *= _REGROWTH
        if not (jobs := list(self._jobs.values())):
            return Chunks.none(self.table)
        self.cache.pin(filter(None, map(JobQueue.peek, jobs)))
        plan = Plan(self.table, budget, FairShares(jobs, self.max_sequences, self.cache))
        try:
            if len(jobs) == 1:
                self._continue(jobs[0], plan)
                self._admit(jobs[0], plan, within_share=False)
            else:
                self._share(jobs, plan)
        except _InFlight:
            return Chunks.none(self.table)
        return plan.chunks()

    def launch(self, chunks: Chunks) -> None:
        """Record that a step is under way. Its chunks must `advance` before another is launched."""
        table, indices = self.table, chunks.indices
        self.cache.commit(chunks)
        table.in_flight[indices] = chunks.ends - chunks.starts
        lengths = table.length[indices]
        goes_on = lengths + 1 < table.max_length[indices]
        table.has_placeholder[indices] = goes_on & (chunks.ends == lengths)

    def advance(self, chunks: Chunks) -> None:
        """Record that a launched step was computed, with its prompt logprobs."""
        table, indices = self.table, chunks.indices
        table.computed[indices] = chunks.ends
        table.in_flight[indices], table.has_placeholder[indices] = 0, False
        self.cache.advance(chunks)

    def _share(self, jobs: list[JobQueue], plan: Plan) -> None:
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
            for job in sorted(jobs, key=lambda job: len(job.running) / job.share):
                if self._admit(job, plan, within_share=False):
                    break
        self._reorder(plan)

    def _reorder(self, plan: Plan) -> None:
        """A job with a quarter of the largest share goes first after four steps without tokens."""
        largest = max(job.share for job in self._jobs.values())
        turns = {}
        for name, job in self._jobs.items():
            tokens = int(plan.tokens[job.indices].sum())
            job.steps_passed_over = 0 if tokens else job.steps_passed_over + 1
            must_wait = 0 < job.steps_passed_over < largest / job.share
            turns[name] = job in plan.preempted and not job.running, must_wait, tokens / job.share
        self._jobs = {name: self._jobs[name] for name in sorted(self._jobs, key=turns.__getitem__)}

    def _continue(self, job: JobQueue, plan: Plan) -> None:
        job.pause_steps = max(job.pause_steps - 1, 0) if job.running else 0
        table, indices = self.table, job.indices
        lengths = table.length[indices]
        job.answer_lengths.note_unfinished(lengths - table.prompt_length[indices])
        for sequence in table.sequences[indices[lengths >= table.expected_length[indices]]]:
            self._estimate(job, sequence)
        starts = table.computed[indices] + table.in_flight[indices]
        gaps = lengths + table.has_placeholder[indices] - starts
        decoding = (gaps == 1).nonzero()[0][: plan.budget]
        plan.take_one_each(indices[decoding])

        # Only those that need another block, and prompts, are looked at one by one.
        lacks_room = starts[decoding] >= table.room[indices[decoding]]
        rest = np.concatenate([decoding[lacks_room], (gaps > 1).nonzero()[0]])
        columns = table.sequences[indices[rest]], starts[rest].tolist(), gaps[rest].tolist()
        for sequence, start, gap in zip(*columns, strict=True):
            plan.give_back(sequence)
            if plan.budget and sequence in job.running:
                end = self.cache.chunk_end(sequence, start, start + min(gap, plan.budget))
                plan.take(sequence, self._grow(sequence, start, end, plan) - start)

    def _estimate(self, job: JobQueue, sequence: Sequence) -> None:
        output = job.answer_lengths.expected(sequence)
        self.table.expected_length[sequence.index] = sequence.prompt_length + output

    def _grow(self, sequence: Sequence, start: int, end: int, plan: Plan) -> int:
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

    def _preempt(self, sequence: Sequence, plan: Plan) -> None:
        if sequence.in_flight:
            raise _InFlight
        job = self._jobs[sequence.request.job]
        self._stop(job, sequence)
        job.push(sequence)
        self.cache.expect(sequence)
        self.preemptions += 1
        plan.give_back(sequence)
        plan.preempted.add(job)
        plan.shares.note_preemption(job)
        plan.prefilling = None

    def _admit(self, job: JobQueue, plan: Plan, within_share: bool) -> Sequence | None:
        """Start a job's waiting sequences. Returns the one that found no room, if any did.

        `within_share` stops at the job's share, and pre-empts other jobs to reach it.
        """
        if not job.waiting or not plan.budget or (job in plan.preempted and plan.tokens.any()):
            return None
        skipped: list[Entry] = []
        try:
            while plan.budget and job.pause_steps < 1 and len(skipped) < _MAX_SKIPPED:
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
                self._estimate(job, sequence)
                while not self._start(job, sequence, hit):
                    if not (within_share and (victim := self._victim(job, sequence, hit, plan))):
                        return sequence
                    self._preempt(victim, plan)
                skipped.pop()
                self._prefilling(plan).add(prefix)
                plan.shares.note_start(job, sequence)
                start = sequence.computed
                end = min(len(sequence.tokens), start + plan.budget)
                end = self.cache.chunk_end(sequence, start, end)
                plan.take(sequence, self.cache.extend(sequence, end) - start)
        finally:
            job.put_back(skipped)
        return None

    def _is_booked(self, awaiting: int) -> bool:
        """Sequences that await a snapshot keep their places, or it could be evicted unused."""
        return len(self.running) + awaiting >= self.max_sequences

    def _victim(self, job: JobQueue, sequence: Sequence, hit: Hit, plan: Plan) -> Sequence | None:
        if len(self.running) >= self.max_sequences:
            return plan.shares.victim_for_place(job)
        blocks = blocks_for(self.table.expected_length[sequence.index])
        return plan.shares.victim_for_blocks(job, blocks - hit.start // BLOCK_TOKENS)

    def _prefilling(self, plan: Plan) -> set[Hashable]:
        if plan.prefilling is None:
            table, indices = self.table, self._running_indices()
            sequences = table.sequences[indices[(table.computed < table.prompt_length)[indices]]]
            plan.prefilling = set(map(self.cache.coming_prefix, sequences))
        return plan.prefilling

    def _start(self, job: JobQueue, sequence: Sequence, hit: Hit) -> bool:
        """Run a waiting sequence, if the batch and the cache have room for it."""
        if not self.running:  # a lone sequence may need the whole cache
            self.cache.pin([])
        is_full = len(self.running) >= self.max_sequences
        if is_full or not self.cache.allocate(sequence, hit, self._headroom(sequence)):
            return False
        sequence.started_with = len(sequence.tokens)
        if sequence.cached_tokens is None:
            job.pause_steps += self._pause_after(job, sequence)
            sequence.cached_tokens = sequence.computed
        job.discard(sequence)
        job.running[sequence] = self.running[sequence] = sequence.index
        self.table.run[sequence.index] = next(self._runs)
        job.starved_steps = 0
        return True

    def _pause_after(self, job: JobQueue, sequence: Sequence) -> float:
        """Answers that stop by themselves differ in length, and need no spacing."""
        output = int(self.table.expected_length[sequence.index]) - sequence.prompt_length
        if output < max(sequence.request.max_tokens, BLOCK_TOKENS):
            return 0
        shared = int(self.table.shared_blocks[sequence.index]) * BLOCK_TOKENS
        room = self.cache.pool.size * BLOCK_TOKENS - shared
        prompt = sequence.prompt_length - shared
        waiting = min(len(job.waiting), job.waiting_output // output)  # short ones count for less
        return steps_between_starts(prompt, output, waiting, room, self.max_sequences)

    def _headroom(self, sequence: Sequence) -> Headroom:
        """The blocks that it and the running sequences will grow into before it ends."""
        if not self.running:
            return Headroom()
        length, windows = len(sequence.tokens), self.cache.windows
        output = max(int(self.table.expected_length[sequence.index]) - length, 1)
        steps = length // self.token_budget + output + 1
        at_most = blocks_for(length) + (len(self.running) + 1) * blocks_for(steps)
        if at_most < self.cache.available:  # no forecast is needed
            return Headroom()
        indices = np.append(self._running_indices(), sequence.index)
        return Headroom(
            peak_growth(self.table, indices, steps),
            peak_growth(self.table, indices, steps, windows.span) if windows else 0,
        )

    def _running_indices(self) -> Indices:
        return np.fromiter(self.running.values(), np.intp, len(self.running))

    def _stop(self, job: JobQueue, sequence: Sequence) -> None:
        job.running.pop(sequence, None)
        self.running.pop(sequence, None)
        self.cache.free(sequence)
        table, index = self.table, sequence.index
        table.run[index] = table.in_flight[index] = table.has_placeholder[index] = 0
