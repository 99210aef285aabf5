"""A run through the queue. Once its plan is stored, `tick` can take every further step."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from batchmill.jobs import catalog, logs
from batchmill.jobs.client import Client
from batchmill.jobs.digests import digest
from batchmill.jobs.documents import Document, new_token
from batchmill.jobs.errors import (
    BatchmillError,
    JobConflict,
    JobNotFound,
    QueueUnavailable,
    StoreError,
    StoreUnavailable,
    UnknownFormat,
)
from batchmill.jobs.evaluation import ACTIVE, VIA, conclusion, runs
from batchmill.jobs.evaluation.plan import Plan
from batchmill.jobs.evaluation.report import Report, Summary
from batchmill.jobs.manifest import Manifest, final_manifest
from batchmill.jobs.options import check_name
from batchmill.jobs.store import Store


class Progress(Document):
    """An unfinished run's entry in the index. Creating it is the moment at which it starts."""

    start: Summary
    plan: str  # the key of its plan
    submitted: bool = False
    attempts: int = 1
    submitter_until: float  # only saves effort: to submit a job twice is harmless


def new_start(plan: Plan, run_id: str | None = None, **facts: str | None) -> Summary:
    suite, now = plan.suite, round(time.time(), 3)
    made_up = f"{suite.name}-{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%SZ}-{new_token()[:4]}"
    return Summary.model_validate(
        {
            "id": made_up if run_id is None else check_name(run_id, "run id"),
            "suite": suite.name,
            "created_at": now,
            "models": list(suite.models),
            "tasks": list(suite.tasks),
        }
        | facts
    )


def submit(
    client: Client, plan: Plan, run_id: str | None = None, schedule: str | None = None
) -> str:
    """Start a run, and return its id, which is also its job's. With an id, safe to repeat."""
    store = client.store
    start = new_start(plan, run_id, schedule=schedule)
    start.job = start.id
    client.check()
    conclusion.check_baseline(store, plan.suite)

    encoded = plan.encode()
    key = f"{runs.folder_of(start.id)}plan-{digest(encoded.decode())}.json"
    if not exists(store, start.id):
        if catalog.find(store, start.id) and not exists(store, start.id):
            raise JobConflict(f"A job is called {start.id!r} already: choose another id.")
        store.put(key, encoded)
        until = time.time() + client.settings.patience(0)
        ours = Progress(start=start, plan=key, submitter_until=until)
        store.create(ACTIVE + start.id, ours.encode())
    progress = Progress.read(store, ACTIVE + start.id)
    if (progress.plan != key) if progress else (store.get(key) is None):
        raise JobConflict(
            f"The evaluation {start.id!r} exists already, with another suite or other data: "
            "choose another id."
        )
    if progress and not progress.submitted and not runs.report(store, start.id):
        _submit_job(client, progress.start, plan)
    return start.id


def exists(store: Store, run_id: str) -> bool:
    return runs.is_active(store, run_id) or runs.report(store, run_id) is not None


def finish(client: Client, run_id: str) -> bool:
    """The tick's part: `advance`, and then call the webhook and strike the run off."""
    report = advance(client, run_id)
    if report is None or not runs.is_active(client.store, run_id):
        return False
    conclusion.announce(client.store, client.settings, report)
    client.store.delete(ACTIVE + run_id)
    return True


def advance(client: Client, run_id: str) -> Report | None:
    """Take whichever step is due. Returns the report, once there is one."""
    store = client.store
    progress = Progress.read(store, ACTIVE + run_id)
    report = runs.report(store, run_id)
    if progress is None:
        return report
    report = report or _report_if_over(client, progress)
    return report and conclusion.publish(store, report)


def wait(client: Client, run_id: str, on_progress: Callable[[Manifest], None]) -> Report:
    """Outlasts an outage of the store. The webhook is left to the ticks, which have its address."""
    if not exists(client.store, run_id):
        raise runs.RunNotFound(client.store, run_id)
    while True:
        with suppress(StoreUnavailable, QueueUnavailable):
            if report := advance(client, run_id):
                return report
            with suppress(JobNotFound):
                client.wait(run_id, on_progress=on_progress)
        time.sleep(0.2)


def _report_if_over(client: Client, progress: Progress) -> Report | None:
    store, start = client.store, progress.start
    manifest = final_manifest(store, start.id)
    if manifest is None:
        if catalog.find(store, start.id):
            return None
        if not progress.submitted and not _take_over(client, progress):
            return None
    plan = Plan.read(store, progress.plan)
    if plan is None:
        store.delete(ACTIVE + start.id)
        store.delete(runs.index_key(start))
        raise UnknownFormat(f"{store.address}/{progress.plan} is missing; its run is dropped.")
    try:
        if manifest:
            return conclusion.score_run(store, start, plan, manifest, client.results(start.id))
        if not progress.submitted:
            _submit_job(client, start, plan)
            return None
        reason = "Its job was deleted before it was scored."
    except (StoreError, QueueUnavailable):
        raise
    except BatchmillError as error:
        reason = str(error)
    except Exception as error:  # or this run would break every tick from now on
        logs.fault("evaluation_fault", "An evaluation could not be scored.", run=start.id)
        reason = f"Its records could not be scored ({type(error).__name__})."
    return conclusion.failed_run(store, start, plan, reason)


def _take_over(client: Client, progress: Progress) -> bool:
    """From a submitter that seems to have died."""
    key = ACTIVE + progress.start.id
    current, version = Progress.read_versioned(client.store, key)
    if current is None or current.submitted or time.time() < current.submitter_until:
        return False
    current.submitter_until = time.time() + client.settings.patience(current.attempts)
    current.attempts += 1
    return client.store.swap(key, current.encode(), version) is not None


def _submit_job(client: Client, start: Summary, plan: Plan) -> None:
    store = client.store
    store.create(runs.index_key(start), start.encode())
    origin = {"via": VIA} | ({"schedule": start.schedule} if start.schedule else {})
    client.submit(plan.requests(), id=start.id, options=plan.job_options(), origin=origin)
    Progress.update(store, ACTIVE + start.id, lambda it: setattr(it, "submitted", True))
