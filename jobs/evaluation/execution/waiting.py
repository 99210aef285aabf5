"""Why an evaluation has no report yet: its job's reason, or a step that no process has taken."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from batchmill.jobs.client import Client
from batchmill.jobs.errors import JobNotFound, UnknownFormat
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.results.waiting import PROGRESS_SECONDS, read_status
from batchmill.jobs.state.heartbeat import LivingWorkers
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.waiting_reason import awaits_tick


def waiting_reasons(client: Client, run_ids: Sequence[str]) -> dict[str, str]:
    """The reason of each of these runs that waits, by its id."""
    workers = LivingWorkers(client.store)

    def read(run_id: str) -> str | None:
        try:
            return _why_waiting(client, run_id, workers)
        except UnknownFormat as error:
            return str(error)

    reasons = zip(run_ids, client.store.map(read, run_ids), strict=True)
    return {run_id: reason for run_id, reason in reasons if reason}


def wait_for_report(
    client: Client,
    run_id: str,
    on_progress: Callable[[Manifest], None],
    on_reason: Callable[[str], None],
) -> None:
    """As `queued.wait`. `on_reason` hears once of each reason that no job's manifest gives."""
    said, ask_at = None, 0.0

    def on_stall() -> None:
        nonlocal said, ask_at
        if time.monotonic() >= ask_at:
            ask_at = time.monotonic() + PROGRESS_SECONDS
            if (reason := waiting_reasons(client, [run_id]).get(run_id)) and reason != said:
                on_reason(said := reason)

    queued.wait(client, run_id, on_progress, on_stall)


def _why_waiting(client: Client, run_id: str, workers: LivingWorkers) -> str | None:
    store = client.store
    active = queued.read_active_run(store, run_id) if runs.is_active(store, run_id) else None
    if active is None or runs.report(store, run_id):
        return None
    with suppress(JobNotFound):
        manifest = read_status(client, run_id, workers)
        if not manifest.is_finished:
            return manifest.waiting_reason
        queued.read_plan(store, run_id, active.plan)  # a damaged one stops every tick
        return _why_unscored(client, active, workers)
    if active.submitted:
        return f"Its job was deleted, and the run has yet to be closed. {awaits_tick(workers)}"
    return "Its job is being submitted. If the submitter has died, a later tick takes over."


def _why_unscored(client: Client, active: queued.ActiveRun, workers: LivingWorkers) -> str | None:
    """Of a run whose first job has ended."""
    if active.judge == "due":
        return f"Its job has ended, and its judge's has yet to be submitted. {awaits_tick(workers)}"
    if active.judge:
        job_id = queued.judge_job_id(active.start.id)
        with suppress(JobNotFound):
            manifest = read_status(client, job_id, workers)
            if not manifest.is_finished:
                reason = manifest.waiting_reason
                return reason and f"Its judge's job, {job_id}: {reason}"
    after = active.after
    if after and runs.is_active(client.store, after) and not runs.report(client.store, after):
        return (
            f"Its job has ended, and it is scored after {after}, the checkpoint before it. To do "
            "without that one, cancel its job."
        )
    return f"Its job has ended, and has yet to be scored. {awaits_tick(workers)}"
