"""What a worker knows of one job in its queue, and how it gets a shard of it."""

import math
import random
import time
from collections.abc import Collection

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, JobNotFound
from batchmill.jobs.records import Line, Problem
from batchmill.jobs.settings import covers
from batchmill.jobs.state import heartbeat, transitions
from batchmill.jobs.state.job import Job, JobState
from batchmill.jobs.state.lease import Lease
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.health import Health


def crowding(rivals: int) -> float:
    """How much more seldom to do what costs more with each rival, such as reading every lease."""
    return max(rivals / 8, 1)


class JobHandle:
    def __init__(self, context: WorkerContext, job: Job) -> None:
        self.job = job
        self.progress_reader = ProgressReader(context.store, job)
        self.health = [Health() for _ in job.models]
        self.served_at = 0.0
        self.is_stuck = False  # whether only damaged shards may be left
        self.survived: set[int] = set()  # shards that were taken from this worker while it lived
        self.refused: set[int] = set()  # models outside BATCHMILL_MODELS that were handed back
        self._context = context
        self._state_at = self._latency = 0.0
        self.refresh_state(0)
        self._free: dict[int, bool] = {}  # shard: whether it has never been claimed
        self._surveyed_at: float | None = None
        self._has_seen_all_done = False
        self._tried: set[int] = set()
        self._excuses: dict[int, tuple[str, float]] = {}

    def refresh_state(self, older_than: float) -> None:
        """Raises JobNotFound if the job has been deleted."""
        if time.monotonic() - self._state_at >= older_than:
            self._state_at = time.monotonic()
            self.state: JobState = transitions.read_state(self._context.store, self.job)
            self._latency = time.monotonic() - self._state_at

    def is_running(self, model: int) -> bool:
        return not (self.state.ending or self.job.why_not_run(self.state, model))

    def wanted_models(self) -> list[int]:
        models = range(len(self.job.models))
        return [model for model in models if self.is_running(model) and not self.excuse(model)]

    def rest(self, model: int, reason: str) -> None:
        """This worker cannot serve the model now, so it leaves the other shards alone too."""
        pause = math.inf if self._context.alone else self._context.settings.lease_seconds / 2
        self._excuses[model] = reason, time.monotonic() + pause

    def leave_to_others(self) -> None:
        """Claim nothing of a model that this worker may not load, and another may."""
        context = self._context
        places = {model: self.job.models[model].location for model in self.wanted_models()}
        barred = [it for it in places if not context.settings.allows_model(places[it])]
        workers = (
            heartbeat.living(context.store, context.queue) if barred and not context.alone else []
        )
        for model in barred:
            if any(covers(worker.may_load, places[model]) for worker in workers):
                self.rest(model, f"The worker {context.name} leaves this model to others.")

    def excuse(self, model: int) -> str | None:
        reason, until = self._excuses.get(model, (None, 0))
        return reason if time.monotonic() < until else None

    def revision(self, model: int) -> str | None:
        return self.job.models[model].revision or self.state.pins.get(model)

    def pin(self, model: int, revision: str) -> str:
        """The first worker's revision stands for all."""
        self.state = transitions.pin_revision(self._context.store, self.job, model, revision)
        return self.state.pins[model]

    def halt(self, model: int, problem: Problem) -> None:
        self.state = transitions.halt_model(self._context.store, self.job, model, problem)

    def look_again(self) -> None:
        self._surveyed_at = None
        # A ledger never rereads a finished shard, but one whose lease is lost has to run again.
        if self._has_seen_all_done:
            self.progress_reader, self._has_seen_all_done = (
                ProgressReader(self._context.store, self.job),
                False,
            )

    def snapshot(self) -> JobProgress:
        snapshot = self.progress_reader.snapshot()
        self._surveyed_at = time.monotonic()
        self.is_stuck = snapshot.is_stuck(self.state)
        self._has_seen_all_done = not snapshot.unfinished
        if self._context.alone:  # each shard gets one try, whatever its lease says
            free = [it for it in snapshot.runnable(self.state) if it not in self._tried]
        else:
            free = snapshot.free(self.state)
        self._free = {shard: snapshot.unfinished[shard] is None for shard in free}
        return snapshot

    def may_be_over(self) -> bool:
        """Cheaper to learn than whether it is."""
        if not self.progress_reader.untouched():
            return True
        self.refresh_state(0)
        return not all(map(self.is_running, range(len(self.job.models))))

    def is_stranded_without(self, models: Collection[int]) -> bool:
        """Whether nobody is at work on the job, and it has no shard for these models."""
        return not self.snapshot().holders() and not self._nearest(models, (), 1)

    def claim(self, models: Collection[int], held: Collection[int], rivals: int) -> Lease | None:
        """A shard for one of `models`, other than those `held`."""
        context = self._context
        if not models:
            return None
        patience = context.settings.lease_seconds / 2 * crowding(rivals)
        if self._surveyed_at is None or time.monotonic() - self._surveyed_at > patience:
            self.snapshot()
        while not context.stopping:
            near = self._nearest(models, held, 1 + 4 * rivals)
            if not near:
                return None
            shard = random.choice(near)  # so that rivals seldom reach for the same one
            untouched = self._free.pop(shard)
            self._tried.add(shard)
            if lease := Lease.claim(
                context.store,
                self.job,
                shard,
                context.name,
                context.settings.lease_seconds,
                untouched=untouched,
                force=context.alone,
                latency=self._latency,
            ):
                if shard in self.survived:  # so its lapses are not deaths, and blame no line
                    self.survived.discard(shard)
                    lease.state.attempts, lease.state.suspects = 1, []
                self.served_at = time.monotonic()
                return lease
            if untouched:
                still = set(self.progress_reader.untouched())
                self._free = {it: new for it, new in self._free.items() if it in still or not new}
        return None

    def begin(self, lease: Lease) -> list[Line]:
        """The lines that a fresh claim has left to run. Raises Damaged if the shard is."""
        try:
            return self._context.store.both(lease.unrecorded_lines, self._note_start)[0]
        except Damaged as error:
            damage = str(error)
            try:
                self.refresh_state(0)
            except JobNotFound:
                self._context.store.delete(self.job.lease_key(lease.shard))
                raise
            if self.state.ending:
                raise
        lines = lease.start_over()  # raises again, unless it was only a checkpoint
        facts = {"job": self.job.id, "shard": lease.shard}
        logs.warning("checkpoint_lost", f"{damage} Its shard runs again.", **facts)
        return lines

    def _note_start(self) -> None:
        if self.state.started_at is None:
            self.state = transitions.mark_started(self._context.store, self.job)

    def _nearest(self, models: Collection[int], held: Collection[int], count: int) -> list[int]:
        near = []
        for shard in self._free:
            if self.job.shards[shard].model in models and shard not in held:
                near.append(shard)
                if len(near) == count:
                    break
        return near
