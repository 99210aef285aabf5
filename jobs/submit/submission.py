"""Submission, for every way in: the client, the CLI, the inbox, schedules and the HTTP API.

`run` and `retry` stage their jobs themselves, and join at `start`.
"""

from collections.abc import Callable, Mapping, Sequence

from batchmill.jobs import logs
from batchmill.jobs.errors import InputRefused, QueueUnavailable
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import JobOptions, check_name
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.services import Services
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.submit.intake import stage


def new_job_id() -> str:
    return f"batch_{new_token()}"


def submit(
    services: Services,
    files: Sequence[InputFile],
    job_id: str | None,
    options: JobOptions,
    origin: Mapping[str, str],
    *,
    max_lines: int | None = None,
    admit: Callable[[Job], None] = lambda _: None,
) -> Job:
    """Stage the input and start the job. `admit` may edit the staged job, or raise InputRefused."""
    job_id = new_job_id() if job_id is None else check_name(job_id, "job id")
    services.check()
    staged = stage(services.store, job_id, files, options, dict(origin), max_lines)
    try:
        admit(staged)
    except InputRefused:
        catalog.discard(services.store, catalog.Listing.of(staged))
        raise
    return start(services, staged)


def start(services: Services, staged: Job) -> Job:
    """Commit a staged job and wake workers. A repeated submission returns the earlier job."""
    job = catalog.commit(services.store, staged)
    if job.shards and services.queues and job.token == staged.token:
        try:
            services.queues.wake(job.options.queue, len(job.shards))
        except QueueUnavailable as error:
            logs.warning("not_queued", f"{error} The next tick will queue the job.", job=job.id)
    if not job.shards or staged.barred:  # it may have nothing for a worker to do
        end_job(services, ProgressReader(services.store, job).snapshot())
    return job
