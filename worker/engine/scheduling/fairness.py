"""How jobs share the running sequences and the KV cache, and whose sequence is pre-empted.

Each job is owed its share of both, and may use what the others leave. A job below its share
pre-empts the newest sequence of one above it. A job that runs nothing may pre-empt any job, but
another job's last sequence only after that has had a time slice, so every job makes progress.
A job's blocks include those that its sequences are expected to grow into.
"""

from collections.abc import Callable

from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.kv_cache.sizes import blocks_for
from batchmill.worker.engine.scheduling.forecast import peak_growth
from batchmill.worker.engine.scheduling.job_queue import JobQueue
from batchmill.worker.engine.sequence import Sequence

_SHORTEST_SLICE_STEPS = 32
_RECOMPUTED_TOKENS_A_STEP = 8  # of a slice: a sequence that is dear to compute again gets longer


class FairShares:
    """The jobs' shares while one step is planned."""

    def __init__(self, jobs: list[JobQueue], max_sequences: int, cache: CacheManager) -> None:
        self._jobs = jobs
        all_shares = sum(job.share for job in jobs)
        # These are what a job with a `share` of 1 is owed.
        self._sequences_each = max_sequences / all_shares
        self._blocks_each = cache.pool.size / all_shares
        # A job's use is its larger share of the two pools, counted in blocks of full attention.
        self._window_weight = cache.pool.size / cache.windows.pool.size if cache.windows else 0
        self._window_span = cache.windows.span if cache.windows else 0
        self._held: dict[JobQueue, tuple[set[int], set[int]]] = {}  # a shared prefix counts once
        self._growth: dict[JobQueue, int] = {}

    def is_below_share(self, job: JobQueue) -> bool:
        has_places = len(job.running) < self._sequences_each * job.share
        return has_places and self._blocks(job) < self._blocks_each * job.share

    def note_start(self, job: JobQueue, sequence: Sequence) -> None:
        if job in self._held:
            self._hold(job, sequence)
            expected = blocks_for(sequence.table.expected_length[sequence.index] - 1)
            self._growth[job] += max(expected - len(sequence.blocks), 0)

    def note_preemption(self, job: JobQueue) -> None:
        self._held.pop(job, None)

    def victim_for_place(self, claimant: JobQueue) -> Sequence | None:
        """Whom to pre-empt so that `claimant` may start a sequence in a full batch."""
        return self._victim(claimant, 1, lambda job: len(job.running), self._sequences_each)

    def victim_for_blocks(self, claimant: JobQueue, blocks: int) -> Sequence | None:
        """Whom to pre-empt so that `claimant` may start a sequence that needs so many blocks."""
        blocks = max(blocks, int(min(blocks, self._window_span) * self._window_weight))
        owed = self._blocks_each * claimant.share
        if claimant.running and self._blocks(claimant) + blocks > owed / 2:
            return None  # nearer to their shares, jobs would pre-empt each other in turn
        return self._victim(claimant, blocks, self._blocks, self._blocks_each)

    def victim_for_growth(self) -> Sequence | None:
        """Whom to pre-empt so that a running sequence gets a block. None: the newest of all."""
        if len(self._jobs) == 1:
            return None
        return _newest_of_largest(self._jobs, self._blocks, self._blocks_each)

    def _victim(
        self, claimant: JobQueue, wanted: int, usage: Callable[[JobQueue], int], each: float
    ) -> Sequence | None:
        if usage(claimant) + wanted > each * claimant.share and claimant.running:
            return None
        others = [job for job in self._jobs if job is not claimant]
        if claimant.running:
            others = [
                job for job in others if len(job.running) > 1 and usage(job) > each * job.share
            ]
        return _newest_of_largest(others, usage, each)

    def _blocks(self, job: JobQueue) -> int:
        if job not in self._held:
            self._held[job] = set(), set()
            for sequence in job.running:
                self._hold(job, sequence)
            self._growth[job] = _peak_growth(job)
        blocks, window_blocks = self._held[job]
        return max(len(blocks) + self._growth[job], int(len(window_blocks) * self._window_weight))

    def _hold(self, job: JobQueue, sequence: Sequence) -> None:
        blocks, window_blocks = self._held[job]
        blocks.update(sequence.blocks)
        if sequence.window_blocks:
            window_blocks.update(sequence.window_blocks[sequence.window_start :])


def _peak_growth(job: JobQueue) -> int:
    if not job.running:
        return 0
    table, indices = job.newest.table, job.indices
    steps = (table.expected_length[indices] - table.length[indices]).max(initial=1)
    return peak_growth(table, indices, steps)


def slice_steps(tokens: int) -> int:
    """The time slice of a sequence that starts with so many tokens."""
    return max(_SHORTEST_SLICE_STEPS, tokens // _RECOMPUTED_TOKENS_A_STEP)


def _newest_of_largest(
    jobs: list[JobQueue], usage: Callable[[JobQueue], int], each: float
) -> Sequence | None:
    """A job that is above its share with several sequences loses one before any loses its last."""
    largest = max(
        filter(_can_spare_one, jobs),
        key=lambda job: (
            len(job.running) > 1 and usage(job) > each * job.share,
            usage(job) / job.share,
        ),
        default=None,
    )
    return largest.newest if largest else None


def _can_spare_one(job: JobQueue) -> bool:
    if len(job.running) != 1:
        return bool(job.running)
    last = job.newest
    return len(last.tokens) - last.started_with >= slice_steps(last.started_with)
