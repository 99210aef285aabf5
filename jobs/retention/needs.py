"""What must stay whatever its age, because unfinished work, a schedule or a suite will read it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchmill.jobs import evaluation, schedules
from batchmill.jobs.errors import BatchmillError, StoreUnavailable
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import history
from batchmill.jobs.options import PREVIOUS_RUN
from batchmill.jobs.retention import Kind
from batchmill.jobs.retention.baselines import Baselines, Reasons
from batchmill.jobs.reuse import earlier
from batchmill.jobs.reuse.keys import model_key
from batchmill.jobs.schedules import registry, starting
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import MANIFEST, REUSED_FROM
from batchmill.jobs.store import Store

_FRESH_SECONDS = 5


class UnknownNeeds(BatchmillError):
    """Something cannot be read, so anything of the kind that it may name has to stay."""


class Needs:
    """The needs for one kind of thing. They are read again during a long pass, as work begins."""

    def __init__(self, store: Store, kind: Kind) -> None:
        self._store = store
        self._kind = kind
        self._baselines = Baselines(store)
        self._of_listing: dict[catalog.Listing, Reasons] = {}
        self._reasons = Reasons()
        self._stale_at = 0.0

    def current(self) -> Reasons:
        if time.monotonic() >= self._stale_at:
            self._reasons = {id: why for part in self._parts() for id, why in part.items()}
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        return self._reasons

    def _parts(self) -> Iterator[Reasons]:
        """A need passes from a schedule to its run, and then to the history: hence this order."""
        store = self._store
        if self._kind != "upload":
            yield from store.map(self._of_schedule, schedules.names(store))
        if self._kind == "report":
            yield from map(self._of_run, evaluation.unfinished(store))
            yield from map(self._of_suite, history.suites(store))
        else:
            listings = [listing for listing, _ in catalog.active(store)]
            store.map(self._read_job, [it for it in listings if it not in self._of_listing])
            yield from self._of_listing.values()

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable:
            raise
        except BatchmillError as error:
            message = f"No {self._kind} is removed, as {what} may need it. {error}"
            raise UnknownNeeds(message) from error

    def _read_job(self, listing: catalog.Listing) -> None:
        with self._reading(f"the job {listing.id}"):
            job = catalog.resolve(self._store, listing)
            if job is None or self._store.get(job.key(MANIFEST)):
                return
        labels = ["input_file_id"] if self._kind == "upload" else ["retry_of", REUSED_FROM]
        ids = (id for label in labels for id in job.origin.get(label, "").split(",") if id)
        self._of_listing[listing] = dict.fromkeys(ids, f"the unfinished job {job.id} uses it")

    def _of_run(self, run_id: str) -> Reasons:
        reasons = {run_id: "it has not ended"}
        with self._reading(f"the evaluation {run_id}"):
            active = queued.read_active_run(self._store, run_id)
            if active and (plan := queued.read_plan(self._store, run_id, active.plan)):
                reasons |= self._baselines.of_runs(plan.suite, [active.start])
        return reasons

    def _of_suite(self, suite: str) -> Reasons:
        with self._reading(f"the suite {suite}"):
            return self._baselines.of_history(suite)

    def _of_schedule(self, name: str) -> Reasons:
        with self._reading(f"the schedule {name}"):
            schedule, reasons = registry.read(self._store, name)[0], Reasons()
            if schedule is None:
                return reasons
            if schedule.kind == "suite" and self._kind == "report":
                reasons = self._baselines.of_schedule(starting.suite_of(schedule))
            elif schedule.options and schedule.options.reuse and self._kind == "job":
                job_ids = self._reused(schedule, schedule.options.reuse)
                reasons = dict.fromkeys(job_ids, f"the schedule {name} reuses its answers")
        if schedule.claim:  # only the run's existence keeps it from starting again
            reasons[schedule.claim.firing.id] = f"the schedule {name} has yet to record it"
        return reasons

    def _reused(self, schedule: registry.Schedule, reuse: str) -> Iterator[str]:
        """For each model, the runs back to the latest that ran every line, as `attach` reads."""
        if reuse != PREVIOUS_RUN:
            yield reuse
            return
        covered: set[object] = set()
        for run in earlier.in_store(self._store, starting.ids_to_reuse(schedule, reuse)):
            models = set(map(model_key, run.job.models))
            if not models <= covered:
                yield run.job.id
                if run.has_run_every_line():
                    covered |= models
