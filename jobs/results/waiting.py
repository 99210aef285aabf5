"""Waits for a job's end, with as few calls to the store as will notice it promptly."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from batchmill.jobs.errors import Damaged, QueueUnavailable, StoreUnavailable
from batchmill.jobs.results import lifecycle
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.state.progress import ProgressReader

if TYPE_CHECKING:
    from batchmill.jobs.broker.queues import Queues
    from batchmill.jobs.client import Client

PROGRESS_SECONDS = 2.0
_QUICKEST_POLL_SECONDS = 0.1
_SLOWEST_POLL_SECONDS = 2.0


def wait_for_end(
    client: "Client",
    job_id: str,
    timeout: float | None,
    on_progress: Callable[[Manifest], None] | None,
    progress_seconds: float = PROGRESS_SECONDS,
) -> Manifest:
    """The final manifest. Outlasts an outage of the store or Redis; raises TimeoutError."""
    store = client.store
    try:
        job = catalog.load(store, job_id)
    except Damaged:  # a job that has ended no longer needs its job.json
        if manifest := final_manifest(store, job_id):
            return manifest
        raise
    progress_reader = ProgressReader(store, job)
    report_at = time.monotonic()
    deadline = math.inf if timeout is None else report_at + timeout
    with closing(_looks(client.queues, job, deadline)) as looks:
        for now in looks:
            with suppress(StoreUnavailable):
                if manifest := final_manifest(store, job.id):
                    return manifest
                if now >= report_at:
                    report_at = now + progress_seconds
                    # Reading the state raises if the job has been deleted.
                    if on_progress or job.read_state(store).cancelled_at is not None:
                        manifest = lifecycle.progress(client, progress_reader)
                        if manifest.is_finished:
                            return manifest
                        if on_progress:
                            on_progress(manifest)
            if now >= deadline:
                break
    raise TimeoutError(f"The job {job.id!r} has not ended after {timeout:g} seconds.")


def _looks(queues: "Queues | None", job: Job, deadline: float) -> Generator[float, None, None]:
    """The moments at which to look. Redis is only a hint, so they come without its word too."""
    started_at = time.monotonic()

    def within_deadline(seconds: float) -> float:
        return max(min(seconds, deadline - time.monotonic()), 0)

    if queues:
        with suppress(QueueUnavailable), queues.listening_for_end(job.token) as sleep:
            while True:
                yield time.monotonic()
                sleep(within_deadline(_SLOWEST_POLL_SECONDS))
    while True:
        yield time.monotonic()
        pause = max((time.monotonic() - started_at) / 100, _QUICKEST_POLL_SECONDS)
        time.sleep(within_deadline(min(pause, _SLOWEST_POLL_SECONDS)))
