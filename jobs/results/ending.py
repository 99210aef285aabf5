"""The one route by which a job ends, whichever process finds that it is over."""

from collections.abc import Callable
from contextlib import suppress

from batchmill.jobs import logs
from batchmill.jobs.errors import QueueUnavailable, StoreError
from batchmill.jobs.results.assembly import assemble
from batchmill.jobs.services import Services
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.webhooks import outbox


def end_job(
    services: Services,
    progress: JobProgress,
    give_up: Callable[[], bool] = lambda: False,
    *,
    force: bool = False,
    retire: bool = False,
) -> Manifest | None:
    """Write the results and wake whoever waits. Returns None if the job is not over, or if another
    process is assembling it.

    `force` is for `run`, which knows that all other processes are dead. Workers and ticks also
    `retire` the job. A client leaves that to the next tick, as it may lack the webhook's settings.
    """
    manifest = assemble(services.store, progress, services.settings.lease_seconds, give_up, force)
    if manifest and services.queues:
        with suppress(QueueUnavailable):
            services.queues.announce_end(progress.job.token)
    if manifest and retire:
        retire_job(services, progress.job, manifest)
    return manifest


def retire_job(services: Services, job: Job, manifest: Manifest) -> None:
    """Queue an ended job's webhook event, delete its checkpoints, and strike it off the index."""
    store, has_webhook = services.store, services.settings.wants_event(f"batch.{manifest.status}")
    # An evaluation sends its verdict instead.
    if has_webhook and not (job.is_evaluation or transitions.read_state(store, job).is_announced):
        outbox.add(store, outbox.job_ended(job.token, manifest))
    try:
        catalog.retire(store, job)
    except StoreError:
        if has_webhook:
            transitions.mark_announced(store, job)
        raise
    counts = manifest.request_counts.model_dump()
    logs.info("job_ended", "A job has ended.", job=job.id, status=manifest.status, **counts)
