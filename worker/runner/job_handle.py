"""What a worker knows of one job in its queue, and how it claims a shard of it."""

import math
import random
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, JobNotFound, StoreError
from batchmill.jobs.records import ENGINE_FAULTS, Line, Problem
from batchmill.jobs.reuse import candidates
from batchmill.jobs.reuse.candidates import Candidates
from batchmill.jobs.reuse.repeats import Repeats
from batchmill.jobs.settings import covers
from batchmill.jobs.state import heartbeat, model_identity, transitions
from batchmill.jobs.state.job import Job, JobState
from batchmill.jobs.state.lease import Lease, LeaseLost
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.worker.runner import policy
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.pace_meter import PaceMeter
from batchmill.worker.runner.priority import WEIGHTS

_SMALL_JOB_LINES = 512


def poll_slowdown(peers: int) -> float:
    """The factor by which a large fleet's workers space out reads that grow with the fleet."""
    return max(peers / 8, 1)


class CircuitBreaker:
    """Collects the engine's faults with one model of one job, until that model first succeeds."""

    def __init__(self) -> None:
        self.faults: list[Problem] = []
        self._has_succeeded = False

    def record_success(self) -> None:
        self.faults, self._has_succeeded = [], True

    def record_failure(self, problem: Problem) -> None:
        if problem.code in ENGINE_FAULTS and not self._has_succeeded:
            self.faults.append(problem)


class JobHandle:
    def __init__(self, context: WorkerContext, job: Job) -> None:
        self.job = job
        self.is_small = job.total <= _SMALL_JOB_LINES
        self.progress_reader = ProgressReader(context.store, job)
        self.breakers = [CircuitBreaker() for _ in job.models]
        self.repeats: Repeats | None = None  # read with the first shard
        self.weight = WEIGHTS[job.priority]
        self.meter = PaceMeter()
        self.claimed_at = 0.0
        self.is_stuck = False  # whether only damaged shards may be left
        self._context = context
        self._state_at = self._latency = 0.0
        self._back_offs: dict[int, tuple[str, float]] = {}  # by model: why, and until when
        self._refused: set[int] = set()  # models outside BATCHMILL_MODELS that were handed back
        self._lost: set[int] = set()  # shards whose lease this worker lost while it lived
        self._free: dict[int, bool] = {}  # by shard: whether it has never been claimed
        self._tried: set[int] = set()
        self._scanned_at = -math.inf
        self._has_seen_all_done = False
        self.refresh_state()

    # Any thread may call these. Each change is one assignment or one set operation, so no lock.

    def refresh_state(self, max_age: float = 0) -> None:
        """Raises JobNotFound if the job has been deleted."""
        if time.monotonic() - self._state_at >= max_age:
            self._state_at = time.monotonic()
            self.state: JobState = transitions.read_state(self._context.store, self.job)
            self._latency = time.monotonic() - self._state_at

    def is_running(self, model: int) -> bool:
        return not (self.state.ending or self.job.why_not_run(self.state, model))

    def wanted_models(self) -> list[int]:
        running = filter(self.is_running, range(len(self.job.models)))
        return [model for model in running if not self.back_off_reason(model)]

    def back_off(self, model: int, reason: str) -> None:
        """Claim no shard of a model for a while, since this worker cannot serve it now."""
        context = self._context
        pause = context.settings.lease_seconds / 2 if context.mode.can_wait else math.inf
        self._back_offs[model] = reason, time.monotonic() + pause

    def back_off_reason(self, model: int) -> str | None:
        reason, until = self._back_offs.get(model, (None, 0))
        return reason if time.monotonic() < until else None

    def note_refusal(self, model: int) -> bool:
        """Returns whether this is the first time that the worker refuses the model."""
        is_first = model not in self._refused
        self._refused.add(model)
        return is_first

    def note_lease_lost(self, shard: int) -> None:
        self._lost.add(shard)

    def revision(self, model: int) -> str | None:
        return self.state.pins.get(model) or self.job.models[model].revision

    def pin(self, model: int, revision: str) -> str:
        """Returns the revision that the whole job uses, which another worker may have pinned."""
        self.state = transitions.pin_revision(self._context.store, self.job, model, revision)
        return self.state.pins[model]

    def halt(self, model: int, problem: Problem) -> None:
        self.state = transitions.halt_model(self._context.store, self.job, model, problem)

    def has_results(self, model: int) -> bool:
        """Whether the model has answered any line of the job, on any worker."""
        counts = self.progress_reader.snapshot().counts
        self.refresh_state()  # for a revision that another worker has pinned since
        return model_identity.has_results(self.job, self.state, counts, model)

    def may_be_over(self) -> bool:
        """False if the job surely goes on. This spares the caller a read of every lease."""
        if not self.progress_reader.untouched():
            return True
        self.refresh_state()
        return not all(map(self.is_running, range(len(self.job.models))))

    # Only the claimer's thread calls these.

    def leave_forbidden_models(self) -> None:
        """Back off from each model that this worker may not load, if a living worker may."""
        context, ours = self._context, self._context.settings.model_patterns()

        def may_load(patterns: Collection[str], model: int) -> bool:
            return all(covers(patterns, place) for place in self.job.locations(self.state, model))

        forbidden = [model for model in self.wanted_models() if not may_load(ours, model)]
        workers = heartbeat.living(context.store, context.queue) if forbidden else []
        for model in forbidden:
            if any(may_load(worker.may_load, model) for worker in workers):
                self.back_off(model, f"The worker {context.name} leaves this model to others.")

    def expire_scan(self) -> None:
        """Make the next claim read the leases again."""
        self._scanned_at = -math.inf
        # A reader never rereads a finished shard, but one whose lease is deleted has to run again.
        if self._has_seen_all_done:
            self.progress_reader = ProgressReader(self._context.store, self.job)
            self._has_seen_all_done = False

    def needs_switch(self, served_models: Collection[int], outranks: bool) -> bool:
        """Whether the job has no free shard for `served_models`, and either no worker is on it or
        it outranks this worker's jobs."""
        is_starved = not self._scan().holders()
        return (is_starved or outranks) and not self._first_free(served_models, (), 1)

    def claim(self, models: Collection[int], held: Collection[int], peers: int) -> Lease | None:
        """Claim a shard of one of `models`, other than those that this worker has `held`."""
        context, seconds = self._context, self._context.settings.lease_seconds
        if models and time.monotonic() - self._scanned_at > seconds / 2 * poll_slowdown(peers):
            self._scan()
        while not context.stopping and (shards := self._first_free(models, held, 1 + 4 * peers)):
            shard = random.choice(shards)  # so that peers seldom try the same one
            untouched = self._free.pop(shard)
            self._tried.add(shard)
            if lease := Lease.claim(
                context.store,
                self.job,
                shard,
                context.name,
                seconds,
                untouched=untouched,
                force=context.mode.owns_store,
                latency=self._latency,
                pace=self.meter.pace(),
            ):
                if shard in self._lost:
                    self._lost.discard(shard)
                    lease.forget_crashes()
                self.claimed_at = time.monotonic()
                return lease
            if untouched:  # a peer was quicker, and has probably claimed others too
                still = set(self.progress_reader.untouched())
                self._free = {n: new for n, new in self._free.items() if n in still or not new}
        return None

    def read_work(self, lease: Lease) -> tuple[list[Line], Candidates | None] | None:
        """Return the lines that a fresh claim has left to run, or None if the shard is damaged."""
        try:
            if self.repeats is None:
                self.repeats = Repeats(self._context.store, self.job)
            return self._unrecorded_lines(lease), self._candidates(lease.shard)
        except StoreError:
            lease.release(None, 0)
            _write_once(lease)
            raise
        except Damaged as error:
            if not self.state.ending:
                logs.warning("shard_damaged", str(error), job=self.job.id, shard=lease.shard)
            self.is_stuck = True  # until the next scan says otherwise
            lease.block(str(error), policy.MAX_PAUSE_LEASES * self._context.settings.lease_seconds)
            _write_once(lease)
            return None

    def _unrecorded_lines(self, lease: Lease) -> list[Line]:
        try:
            return self._context.store.both(lease.unrecorded_lines, self._mark_started)[0]
        except Damaged as error:
            try:
                self.refresh_state()
            except JobNotFound:  # the claim has put a lease back into a deleted job's folder
                self._context.store.delete(self.job.lease_key(lease.shard))
                raise
            if self.state.ending:
                raise
            lines = lease.start_over()  # raises again, unless only a checkpoint is damaged
            message = f"{error} Its shard runs again."
            logs.warning("checkpoint_lost", message, job=self.job.id, shard=lease.shard)
            return lines

    def _candidates(self, shard: int) -> Candidates | None:
        try:
            return candidates.read(self._context.store, self.job, shard)
        except Damaged as error:
            logs.warning("not_reused", f"{error} Its lines run.", job=self.job.id, shard=shard)
            return None

    def _mark_started(self) -> None:
        if self.state.started_at is None:
            self.state = transitions.mark_started(self._context.store, self.job)

    def _scan(self) -> JobProgress:
        progress = self.progress_reader.snapshot()
        self._scanned_at = time.monotonic()
        self.is_stuck = progress.is_stuck(self.state)
        self._has_seen_all_done = not progress.unfinished
        if self._context.mode.owns_store:  # each shard gets one try, whatever its lease says
            free = [shard for shard in progress.runnable(self.state) if shard not in self._tried]
        else:
            free = progress.free(self.state)
        self._free = {shard: progress.unfinished[shard] is None for shard in free}
        return progress

    def _first_free(self, models: Collection[int], held: Collection[int], count: int) -> list[int]:
        fitting = (n for n in self._free if self.job.shards[n].model in models and n not in held)
        return list(islice(fitting, count))


def _write_once(lease: Lease) -> None:
    with suppress(StoreError, LeaseLost):  # an unwritten lease just runs out
        lease.write()
