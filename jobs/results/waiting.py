"""Waits for a job's end, with as few calls to the store as will notice it promptly."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, QueueUnavailable, StoreError, StoreUnavailable
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.services import Services
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.heartbeat import LivingWorkers
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest, current_manifest, final_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.state.waiting_reason import no_worker

PROGRESS_SECONDS = 2.0
_WORKER_CHECK_SECONDS = 30
_QUICKEST_POLL_SECONDS = 0.1
_SLOWEST_POLL_SECONDS = 2.0


def read_status(services: Services, job_id: str, workers: LivingWorkers | None) -> Manifest:
    if manifest := final_manifest(services.store, job_id):
        return manifest
    reader = ProgressReader(services.store, catalog.load(services.store, job_id))
    return read_progress(services, reader, workers)


def read_progress(
    services: Services, reader: ProgressReader, workers: LivingWorkers | None
) -> Manifest:
    """An unfinished job's manifest. A cancelled job that no worker holds is ended first."""
    progress, state = reader.snapshot(), transitions.read_state(services.store, reader.job)
    if state.cancelled_at is not None and progress.is_over(state):
        with suppress(StoreError, Damaged):  # a reader may have no right to write
            if manifest := end_job(services, progress):
                return manifest
    return current_manifest(progress, state, workers)


def wait_for_end(
    services: Services,
    job_id: str,
    timeout: float | None,
    on_progress: Callable[[Manifest], None] | None,
    progress_seconds: float = PROGRESS_SECONDS,
    *,
    warns: bool = False,
) -> Manifest:
    """The final manifest. Outlasts an outage of the store or Redis; raises TimeoutError.

    With `warns` it logs, once, that no worker serves the job's queue.
    """
    store = services.store
    try:
        job = catalog.load(store, job_id)
    except Damaged:  # a job that has ended no longer needs its job.json
        if manifest := final_manifest(store, job_id):
            return manifest
        raise
    reader, workers = ProgressReader(store, job), services.living_workers()
    report_at = warn_at = time.monotonic()
    deadline = math.inf if timeout is None else report_at + timeout
    with closing(_poll_times(services, job, deadline)) as poll_times:
        for now in poll_times:
            with suppress(StoreUnavailable):
                if manifest := final_manifest(store, job.id):
                    return manifest
                if warns and now >= warn_at:
                    warn_at = now + _WORKER_CHECK_SECONDS
                    warns = not _warn_if_unserved(services, reader)
                if now >= report_at:
                    report_at = now + progress_seconds
                    # Reading the state raises if the job has been deleted.
                    if on_progress or transitions.read_state(store, job).cancelled_at is not None:
                        if workers and workers.is_stale():
                            workers = services.living_workers()
                        manifest = read_progress(services, reader, workers)
                        if manifest.is_finished:
                            return manifest
                        if on_progress:
                            on_progress(manifest)
            if now >= deadline:
                break
    message = f"The job {job.id!r} has not ended after {timeout:g} seconds."
    with suppress(StoreUnavailable):
        manifest = read_progress(services, reader, services.living_workers())
        if manifest.is_finished:
            return manifest
        message = f"{message} {manifest.waiting_reason or ''}".rstrip()
    raise TimeoutError(message)


def _warn_if_unserved(services: Services, reader: ProgressReader) -> bool:
    reason = read_progress(services, reader, services.living_workers()).waiting_reason or ""
    if is_unserved := no_worker(reader.job.options.queue) in reason:
        hint = "`Client.local()` needs no worker."
        logs.warning("no_worker", f"{reason} {hint}", job=reader.job.id)
    return is_unserved


def _poll_times(services: Services, job: Job, deadline: float) -> Generator[float, None, None]:
    """Sleep until each next poll. A message on Redis cuts the sleep short, but may be lost."""
    started_at = time.monotonic()

    def within_deadline(seconds: float) -> float:
        return max(min(seconds, deadline - time.monotonic()), 0)

    if queues := services.queues:
        with suppress(QueueUnavailable), queues.listening_for_end(job.token) as sleep:
            while True:
                yield time.monotonic()
                sleep(within_deadline(_SLOWEST_POLL_SECONDS))
    while True:
        yield time.monotonic()
        pause = max((time.monotonic() - started_at) / 100, _QUICKEST_POLL_SECONDS)
        time.sleep(within_deadline(min(pause, _SLOWEST_POLL_SECONDS)))
