"""The first and last steps of a job in a fleet, for the client, the server and the workers."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, QueueUnavailable, StoreError
from batchmill.jobs.options import check_name
from batchmill.jobs.results.assembly import assemble
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest, current_manifest
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.store.versioned import new_token

if TYPE_CHECKING:
    from batchmill.jobs.client import Client


def choose_id(given: str | None) -> str:
    return f"batch_{new_token()}" if given is None else check_name(given, "job id")


def start(client: "Client", staged: Job) -> Job:
    """Commit a staged job and wake workers for it. Returns its twin, if it has one."""
    job = catalog.commit(client.store, staged)
    if not job.shards:
        end_if_over(client, ProgressReader(client.store, job).snapshot())
    elif client.queues and job.token == staged.token:
        try:
            client.queues.wake(job.options.queue, len(job.shards))
        except QueueUnavailable as error:
            logs.warning("not_queued", f"{error} The next tick will queue the job.", job=job.id)
    return job


def end_if_over(
    client: "Client", snapshot: JobProgress, give_up: Callable[[], bool] = lambda: False
) -> Manifest | None:
    """Assemble the job and tell those who wait for it, unless another process does."""
    manifest = assemble(client.store, snapshot, client.settings.lease_seconds, give_up=give_up)
    if manifest and client.queues:
        with suppress(QueueUnavailable):
            client.queues.announce_end(snapshot.job.token)
    return manifest


def progress(client: "Client", progress_reader: ProgressReader) -> Manifest:
    """How far an unfinished job has come. If it is cancelled and no worker is left, end it."""
    snapshot, state = progress_reader.snapshot(), progress_reader.job.read_state(client.store)
    if state.cancelled_at is not None and snapshot.is_over(state):
        with suppress(StoreError, Damaged):  # a reader may have no right to write
            if manifest := end_if_over(client, snapshot):
                return manifest
    return current_manifest(snapshot, state)
