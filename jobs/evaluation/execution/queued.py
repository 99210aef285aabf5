"""A run through the queue. Once its plan is stored, `tick` can take every further step."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal

from batchmill.jobs import errors, logs
from batchmill.jobs.client import Client
from batchmill.jobs.errors import BatchmillError, Damaged, JobConflict
from batchmill.jobs.evaluation import ACTIVE
from batchmill.jobs.evaluation.execution import conclusion
from batchmill.jobs.evaluation.execution.conclusion import EndedJob
from batchmill.jobs.evaluation.reports import grading, runs
from batchmill.jobs.evaluation.reports.report import RunReport, RunSummary
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.options import UNLESS_NONE, check_name, is_name
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import VIA_EVALUATION
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.store.claim import TimedClaim
from batchmill.jobs.store.versioned import SECOND_FORMAT, Document, new_token

_PLAN_KEY = re.compile(r"evaluations/[^/]+/plan-[0-9a-f]+\.json")


class ActiveRun(Document):
    """An unfinished run's entry in the index. Creating it is the moment at which it starts."""

    newest_format = SECOND_FORMAT  # its plan's: the first release would end it without the ledger

    start: RunSummary
    plan: str  # the key of its plan
    submitted: bool = False
    attempts: int = 1
    submitter_until: float  # only saves effort: to submit a job twice is harmless
    after: Annotated[str | None, UNLESS_NONE] = None  # the run that is to be scored first
    judge: Annotated[Literal["due", "submitted"] | None, UNLESS_NONE] = None  # its second job

    @classmethod
    def of(cls, start: RunSummary, plan: Plan, key: str, until: float) -> "ActiveRun":
        run = cls(format=plan.format, start=start, plan=key, submitter_until=until)
        run.judge = "due" if plan.suite.judges else None
        return run


def judge_job_id(run_id: str) -> str:
    job_id = f"{run_id}-judge"
    return job_id if is_name(job_id) else f"{run_id[:100]}-{digest(run_id)}-judge"


def new_start(plan: Plan, run_id: str | None) -> RunSummary:
    suite, now = plan.suite, round(time.time(), 3)
    made_up = f"{suite.name}-{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%SZ}-{new_token()[:4]}"
    run_id = made_up if run_id is None else check_name(run_id, "run id")
    return RunSummary(
        id=run_id,
        suite=suite.name,
        created_at=now,
        models=list(suite.models),
        tasks=list(suite.tasks),
        checkpoint=plan.checkpoint,
    )


def submit(
    client: Client,
    plan: Plan,
    run_id: str | None = None,
    schedule: str | None = None,
    after: str | None = None,
) -> str:
    """Start a run, and return its id, which is also its job's. With an id, safe to repeat."""
    store = client.store
    start = new_start(plan, run_id)
    start.job, start.schedule = start.id, schedule
    client.check()
    conclusion.check_baseline(store, plan.suite)

    encoded = plan.encode()
    key = _plan_key(start.id, encoded)
    if not exists(store, start.id):
        for job_id in [start.id, judge_job_id(start.id)] if plan.suite.judges else [start.id]:
            if catalog.find(store, job_id) and not exists(store, start.id):
                advice = "delete it" if plan.checkpoint else "choose another id"
                raise JobConflict(f"A job is called {job_id!r} already: {advice}.")
        store.put(key, encoded)
        until = TimedClaim(client.settings.patience(0)).deadline()
        ours = ActiveRun.of(start, plan, key, until)
        ours.after = after
        store.create(ACTIVE + start.id, ours.encode())
    elif store.get(key):
        store.put(key, encoded)  # in case it is damaged
    active = read_active_run(store, start.id)
    if (active.plan != key) if active else (store.get(key) is None):
        raise JobConflict(
            f"The evaluation {start.id!r} exists already, with another suite or other data: "
            "choose another id."
        )
    if active and not active.submitted and not runs.report(store, start.id):
        _submit_job(client, active.start, plan)
    return start.id


def exists(store: Store, run_id: str) -> bool:
    return runs.is_active(store, run_id) or runs.report(store, run_id) is not None


def read_active_run(store: Store, run_id: str) -> ActiveRun | None:
    """A damaged entry is rebuilt. One that belongs to no run is a stray file."""

    def rebuild() -> ActiveRun:
        key = next(plan_keys(store, run_id), None)
        if key is None:
            raise runs.RunNotFound(store, run_id)
        start = next((run for run in runs.recent(store) if run.id == run_id), None)
        plan = read_plan(store, run_id, key)
        if start is None and plan:
            start = new_start(plan, run_id)
            start.job = run_id
        if start is None or plan is None:
            raise runs.RunNotFound(store, run_id)
        rebuilt = ActiveRun.of(start, plan, key, until=0)
        rebuilt.submitted = catalog.find(store, run_id) is not None
        return rebuilt

    with suppress(runs.RunNotFound):
        active = ActiveRun.read(store, ACTIVE + run_id, rebuild)
        return active if active and active.start.id == run_id else None
    return None


def plan_keys(store: Store, run_id: str) -> Iterator[str]:
    keys = (entry.key for entry in store.entries(runs.folder_of(run_id)))
    return filter(_PLAN_KEY.fullmatch, keys)


def read_plan(store: Store, run_id: str, key: str) -> Plan | None:
    """Read a plan, and verify it against the digest in its key."""
    found = store.get(key)
    if found and _plan_key(run_id, found.data) != key:
        raise Damaged(
            f"{store.address}/{key} is damaged. Submit the suite again under the same id, or "
            "delete the job to drop the run."
        )
    return Plan.read(store, key)


def finish(client: Client, run_id: str) -> bool:
    """For `tick`: `advance`, then call the webhook and remove the run from the active index."""
    report = advance(client, run_id)
    if report is None or not runs.is_active(client.store, run_id):
        return False
    conclusion.announce(client.store, client.settings, report)
    client.store.delete(ACTIVE + run_id)
    return True


def advance(client: Client, run_id: str) -> RunReport | None:
    """Take whichever step is due. Returns the report, once there is one."""
    store = client.store
    active = read_active_run(store, run_id)
    try:
        report = runs.report(store, run_id)
    except Damaged:
        if active is None:
            raise
        store.delete(runs.folder_of(run_id) + runs.REPORT)  # the run can still be scored again
        report = None
    if active is None:
        return report
    report = report or _report_if_over(client, active)
    return report and conclusion.publish(store, report)


def wait(
    client: Client,
    run_id: str,
    on_progress: Callable[[Manifest], None],
    on_stall: Callable[[], None] = lambda: None,
) -> RunReport:
    """Wait for the report, through any outage. Ticks call the webhook: they have its address.

    `on_stall` is called, repeatedly, while the run has no job to follow.
    """
    if not exists(client.store, run_id):
        raise runs.RunNotFound(client.store, run_id)
    followed = None
    while True:
        with suppress(errors.StoreUnavailable, errors.QueueUnavailable):
            if report := advance(client, run_id):
                return report
            active = read_active_run(client.store, run_id)
            job_id = judge_job_id(run_id) if active and active.judge == "submitted" else run_id
            if job_id == followed:
                on_stall()
            with suppress(errors.JobNotFound):
                client.wait(job_id, on_progress=on_progress)
            followed = job_id
        time.sleep(0.2)


def _plan_key(run_id: str, encoded: bytes) -> str:
    return f"{runs.folder_of(run_id)}plan-{digest(encoded.decode(errors='replace'))}.json"


def _report_if_over(client: Client, active: ActiveRun) -> RunReport | None:
    store, start = client.store, active.start
    manifest = final_manifest(store, start.id)
    if manifest is None:
        if catalog.find(store, start.id):
            return None
        if not active.submitted and not _take_over(client, active):
            return None
    judges_id, judged = judge_job_id(start.id), None
    if manifest and active.judge == "submitted":
        is_there = catalog.find(store, judges_id) is not None  # read first, as it may end meanwhile
        judged = final_manifest(store, judges_id)
        if is_there and not judged:
            return None
    has_job_to_submit = active.judge == "due" if manifest else not active.submitted
    if not has_job_to_submit and not _has_its_turn(store, active):
        return None
    try:
        plan = read_plan(store, start.id, active.plan)
    except Damaged:
        if manifest:
            raise
        plan = None
    if plan is None:
        store.delete(ACTIVE + start.id)
        store.delete(runs.index_key(start))
        raise Damaged(f"{store.address}/{active.plan} is missing or damaged; its run is dropped.")
    try:
        if manifest and active.judge == "due":
            return _start_judge(client, active, plan, manifest)
        if manifest and (judged or not active.judge):
            answers = EndedJob(manifest, client.results(start.id))
            grades = EndedJob(judged, client.results(judges_id)) if judged else None
            return conclusion.score_run(store, start, plan, answers, grades)
        if not manifest and not active.submitted:
            _submit_job(client, start, plan)
            return None
        whose = "Its judge's" if manifest else "Its"
        reason = f"{whose} job was deleted before it was scored."
    except (errors.StoreError, errors.QueueUnavailable):
        raise
    except BatchmillError as error:
        reason = str(error)
    except Exception as error:  # or this run would break every tick from now on
        logs.fault("evaluation_fault", "An evaluation could not be scored.", run=start.id)
        reason = f"Its records could not be scored ({type(error).__name__})."
    return conclusion.failed_run(store, start, plan, reason)


def _has_its_turn(store: Store, active: ActiveRun) -> bool:
    """Whether the checkpoint before this one is in the history, where it may be the baseline."""
    if not active.after or not runs.is_active(store, active.after):
        return True
    if report := runs.report(store, active.after):
        conclusion.publish(store, report)
    return report is not None


def _start_judge(
    client: Client, active: ActiveRun, plan: Plan, manifest: Manifest
) -> RunReport | None:
    """Submit the second job, if there is anything to grade. To repeat this is harmless."""
    start = active.start
    active.judge = None
    if conclusion.needs_judge(plan, EndedJob(manifest, client.results(start.id))):
        requests = grading.requests(plan, client.results(start.id))
        origin = _origin(start) | {"evaluation": start.id}
        client.submit(
            requests, id=judge_job_id(start.id), options=plan.judge_options(), origin=origin
        )
        active.judge = "submitted"
    ActiveRun.update(client.store, ACTIVE + start.id, lambda it: setattr(it, "judge", active.judge))
    return _report_if_over(client, active)


def _origin(start: RunSummary) -> dict[str, str]:
    return {"via": VIA_EVALUATION} | ({"schedule": start.schedule} if start.schedule else {})


def _take_over(client: Client, active: ActiveRun) -> bool:
    """Take the run over from a submitter that seems to have died."""
    key = ACTIVE + active.start.id
    current, version = ActiveRun.read_versioned(client.store, key)
    if current is None or current.submitted:
        return False
    claim = TimedClaim(client.settings.patience(current.attempts))
    if not claim.may_replace(current.submitter_until):
        return False
    current.submitter_until = claim.deadline()
    current.attempts += 1
    return client.store.swap(key, current.encode(), version) is not None


def _submit_job(client: Client, start: RunSummary, plan: Plan) -> None:
    store = client.store
    store.create(runs.index_key(start), start.encode())
    client.submit(plan.requests(), id=start.id, options=plan.job_options(), origin=_origin(start))
    ActiveRun.update(store, ACTIVE + start.id, lambda run: setattr(run, "submitted", True))
