"""Submission, for every way in: the client, the CLI, the inbox, schedules and the HTTP API.

`run` and `retry` stage their jobs themselves, and join at `start`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from batchmill.jobs import logs
from batchmill.jobs.errors import InputRefused, QueueUnavailable, StoreError
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import JobOptions, check_name
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.reuse import earlier, matching
from batchmill.jobs.reuse.earlier import EarlierJob
from batchmill.jobs.services import Services
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store import Store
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
    history: Iterable[EarlierJob] | None = None,
) -> Job:
    """Stage the input and start the job. `admit` may edit the staged job, or raise InputRefused.

    `history` is what `options.reuse` stands for, if the caller knows better than the store.
    """
    job_id = new_job_id() if job_id is None else check_name(job_id, "job id")
    services.check()
    if history is None:
        history = _named_by_reuse(services.store, job_id, options, origin)
    staged = stage(services.store, job_id, files, options, dict(origin), max_lines)
    try:
        matching.attach(services.store, staged, history)
        admit(staged)
    except BaseException:
        with suppress(StoreError):  # then `tick` sweeps it
            catalog.discard(services.store, catalog.Listing.of(staged))
        raise
    return start(services, staged)


def _named_by_reuse(
    store: Store, job_id: str, options: JobOptions, origin: Mapping[str, str]
) -> list[EarlierJob]:
    try:
        # A job that came by way of a service must not have this machine's folders read.
        is_own = "via" not in origin
        return earlier.named(store, options.reuse, may_be_folder=is_own) if options.reuse else []
    except InputRefused:
        if catalog.find(store, job_id):  # to repeat a submission stays harmless
            return []
        raise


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
