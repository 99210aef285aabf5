"""How far a job has come, from its leases. A finished shard is read only once."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from batchmill.jobs.state import model_identity
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import Job, JobState
from batchmill.jobs.state.lease import ShardState, read_lease
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import CheckedDocument

_SUMMARY_WORTH_SHARDS = 16
_LEASE_NAME = re.compile(r"[0-9]{8}")


class ShardSummary(CheckedDocument):
    """The stored sum of some finished shards. Every version is true, so any writer may win."""

    done: list[tuple[int, int]]  # half-open ranges
    tally: Counts


@dataclass(frozen=True)
class JobProgress:
    job: Job
    counts: Counts  # of every record so far
    unfinished: dict[int, ShardState | None]  # None: never claimed
    finished: Mapping[int, list[str]]  # the checkpoints of those finished shards that were read

    def holders(self) -> set[str]:
        leases = filter(None, self.unfinished.values())
        return {lease.holder for lease in leases if lease.holder and lease.is_held()}

    def runnable(self, state: JobState) -> list[int]:
        """The unfinished shards that are still meant to run."""
        models = range(len(self.job.models))
        alive = {model for model in models if not self.job.why_not_run(state, model)}
        shards = () if state.ending else self.unfinished
        return [shard for shard in shards if self.job.shards[shard].model in alive]

    def free(self, state: JobState) -> list[int]:
        """The shards that a worker could claim now."""
        leases = ((shard, self.unfinished[shard]) for shard in self.runnable(state))
        return [shard for shard, lease in leases if lease is None or lease.is_free()]

    def blocked(self, state: JobState) -> list[int]:
        """The shards that are meant to run and cannot be read."""
        leases = ((shard, self.unfinished[shard]) for shard in self.runnable(state))
        return [shard for shard, lease in leases if lease and lease.is_blocked()]

    def is_stuck(self, state: JobState) -> bool:
        """Whether only damaged shards are left, so that no worker can help."""
        return 0 < len(self.blocked(state)) == len(self.runnable(state))

    def is_over(self, state: JobState) -> bool:
        """Whether no more records are to be expected."""
        return state.ending is not None or not (self.runnable(state) or self.holders())

    def checkpoints(self) -> dict[int, list[str]]:
        """The names of each unfinished shard's checkpoints."""
        return {
            shard: lease.checkpoints if lease else [] for shard, lease in self.unfinished.items()
        }

    def hand_back_reason(self) -> str | None:
        """Why a runner that has stopped left a shard unfinished."""
        reasons = (lease.waiting_reason for lease in self.unfinished.values() if lease)
        return next(filter(None, reasons), None)

    def warnings(self) -> list[str]:
        """Why the workers that hold shards now are slow, each after its model's name."""
        return [
            f"{model_identity.label(self.job.models, self.job.shards[shard].model)}: {warning}"
            for shard, lease in self.unfinished.items()
            if lease and lease.holder and lease.is_held()
            for warning in lease.warnings.get(lease.holder, ())
        ]


class ProgressReader:
    def __init__(self, store: Store, job: Job) -> None:
        self.job = job
        self._store = store
        self._summary_key = job.work_key("summary.json")
        self._lock = threading.Lock()
        self._done: set[int] = set()
        self._done_counts = Counts()
        self._checkpoints: dict[int, list[str]] = {}
        self._summarised = 0
        self._first_untouched = 0

    def untouched(self) -> list[int]:
        """The shards that nobody has ever claimed. This costs one listing and no reads."""
        start = self._first_untouched
        while start in self._done:
            start += 1
        claimed = self._claimed(start)
        shards = [shard for shard in range(start, len(self.job.shards)) if shard not in claimed]
        self._first_untouched = shards[0] if shards else len(self.job.shards)
        return shards

    def snapshot(self) -> JobProgress:
        with self._lock:
            if len(self.job.shards) - len(self._done) > _SUMMARY_WORTH_SHARDS:
                self._adopt_summary()
            unknown = [shard for shard in range(len(self.job.shards)) if shard not in self._done]
            claimed = sorted(self._claimed(unknown[0]) - self._done) if unknown else []
            unfinished: dict[int, ShardState | None] = dict.fromkeys(unknown)
            counts = self.job.settled.model_copy(deep=True)
            leases = self._store.map(partial(read_lease, self._store, self.job), claimed)
            for shard, (state, _) in zip(claimed, leases, strict=True):
                if state and state.done:
                    del unfinished[shard]
                    self._count_done(shard, state)
                elif state:
                    unfinished[shard] = state
                    counts.add(state.tally)
            counts.add(self._done_counts)
            return JobProgress(self.job, counts, unfinished, dict(self._checkpoints))

    def note_done(self, shard: int, state: ShardState) -> None:
        """Count a shard that the caller has just finished, so that its lease need not be read."""
        with self._lock:
            self._count_done(shard, state)

    def summarise(self) -> None:
        """Store the sum of the finished shards, so that others need not read their leases."""
        with self._lock:
            if len(self._done) - self._summarised < _SUMMARY_WORTH_SHARDS:
                return
            runs = groupby(enumerate(sorted(self._done)), key=lambda pair: pair[1] - pair[0])
            spans = [[shard for _, shard in run] for _, run in runs]
            summary = ShardSummary(
                done=[(span[0], span[-1] + 1) for span in spans], tally=self._done_counts
            )
            self._store.put(self._summary_key, summary.encode())
            self._summarised = len(self._done)

    def _count_done(self, shard: int, state: ShardState) -> None:
        if shard not in self._done:
            self._done.add(shard)
            self._done_counts.add(state.tally)
        self._checkpoints[shard] = state.checkpoints

    def _adopt_summary(self) -> None:
        empty = partial(ShardSummary, done=[], tally=Counts())
        if summary := ShardSummary.read(self._store, self._summary_key, rebuild=empty):
            shards = range(len(self.job.shards))
            done = {shard for start, end in summary.done for shard in shards[start:end]}
            self._summarised = len(done)
            if len(done) > len(self._done):
                self._done, self._done_counts = done, summary.tally

    def _claimed(self, start: int) -> set[int]:
        if start >= len(self.job.shards):
            return set()
        after = self.job.lease_key(start - 1) if start else ""
        folder = self.job.work_key("leases/")
        names = (entry.key.removeprefix(folder) for entry in self._store.entries(folder, after))
        shards = map(int, filter(_LEASE_NAME.fullmatch, names))
        return {shard for shard in shards if shard < len(self.job.shards)}
