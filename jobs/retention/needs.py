"""What must stay whatever its age, because unfinished work, a schedule or a suite will read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from batchmill.jobs import evaluation, schedules
from batchmill.jobs.errors import BatchmillError, JobNotFound, StoreUnavailable
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import history
from batchmill.jobs.options import PREVIOUS_RUN
from batchmill.jobs.retention.baselines import Baselines
from batchmill.jobs.reuse import earlier
from batchmill.jobs.reuse.keys import model_key
from batchmill.jobs.schedules import registry, starting
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import MANIFEST, REUSED_FROM
from batchmill.jobs.store import Store

Kind = Literal["job", "report", "upload"]


class Needs:
    """The needs as they are now. Where one cannot be read, all of the kinds it may name stay."""

    def __init__(self, store: Store) -> None:
        self.reasons: dict[tuple[Kind, str], str] = {}  # why a thing stays, by its kind and id
        self.unknown: dict[Kind, str] = {}  # what could not be read, by the kind that it holds up
        self._store = store
        self._baselines = Baselines(store)
        # A need passes from a schedule to its run, and then to the history, so this is the order.
        for name in schedules.names(store):
            with self._reading(f"the schedule {name}", "job", "report"):
                self._of_schedule(name)
        for listing, _ in catalog.active(store):
            with self._reading(f"the job {listing.id}", "job", "upload"):
                self._of_job(listing)
        for run_id in evaluation.unfinished(store):
            reason = f"the evaluation {run_id} has not ended"
            self.reasons["report", run_id] = self.reasons["job", run_id] = reason
            self.reasons["job", queued.judge_job_id(run_id)] = reason
            with self._reading(f"the evaluation {run_id}", "report"):
                self._of_run(run_id)
        for suite in history.suites(store):
            with self._reading(f"the suite {suite}", "report"):
                self._baselines.add_history(suite)
        for run_id, reason in self._baselines.reasons.items():
            self.reasons.setdefault(("report", run_id), reason)

    @contextmanager
    def _reading(self, what: str, *kinds: Kind) -> Iterator[None]:
        try:
            yield
        except JobNotFound:
            pass  # deleted meanwhile
        except StoreUnavailable:
            raise
        except BatchmillError as error:
            for kind in kinds:
                self.unknown.setdefault(
                    kind, f"No {kind} is removed, as {what} may need it. {error}"
                )

    def _of_job(self, listing: catalog.Listing) -> None:
        job = catalog.resolve(self._store, listing)
        if job is None or self._store.get(job.key(MANIFEST)):
            return
        reason = f"the unfinished job {job.id} uses it"
        for other in (job.origin.get("retry_of"), *job.origin.get(REUSED_FROM, "").split(",")):
            if other:
                self.reasons["job", other] = reason
        if upload := job.origin.get("input_file_id"):
            self.reasons["upload", upload] = reason

    def _of_run(self, run_id: str) -> None:
        active = queued.read_active_run(self._store, run_id)
        if active and (plan := queued.read_plan(self._store, run_id, active.plan)):
            self._baselines.add_run(plan.suite, active.start)

    def _of_schedule(self, name: str) -> None:
        schedule = registry.read(self._store, name)[0]
        if schedule is None:
            return
        if claim := schedule.claim:  # only the run's existence keeps it from starting again
            reason = f"the schedule {name} has yet to record it"
            self.reasons["job", claim.firing.id] = self.reasons["report", claim.firing.id] = reason
        if schedule.kind == "suite":
            with self._reading(f"the schedule {name}", "report"):
                self._baselines.add_schedule(starting.suite_of(schedule))
        elif schedule.options and schedule.options.reuse:
            for job_id in self._reused(schedule, schedule.options.reuse):
                self.reasons["job", job_id] = f"the schedule {name} reuses its answers"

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
