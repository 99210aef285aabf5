"""A job's overview, and the frame that all its pages share."""

import json
from collections.abc import Hashable
from functools import lru_cache
from itertools import chain

from fastapi import APIRouter
from starlette.responses import Response

from batchmill.jobs.client import Client
from batchmill.jobs.errors import Damaged
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import RETRYABLE
from batchmill.jobs.server.dashboard import exchanges, reading, search
from batchmill.jobs.server.dashboard.evaluations import evaluation_of, existing_jobs
from batchmill.jobs.server.dashboard.exchanges import Exchange
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.templates import html
from batchmill.jobs.state.job import ERRORS, REUSED_FROM

_EXAMPLES = 3
_EARLIER_JOBS = "retry_of", REUSED_FROM  # the keys of an origin that hold ids
_SHOWN_OPTIONS = {"template", "labels", "answer_schema", "set", "limit", "sampling_defaults"}

router = APIRouter(include_in_schema=False)


@router.get("/jobs/{job_id}")
def overview(job_id: str, service: Served, live: bool = True) -> Response:
    client = service.client
    progress = JobStats.read(client, job_id)
    job = progress.manifest
    deleted = reading.deleted_files(client.store, job)
    wanted = tuple((code, min(count, _EXAMPLES)) for code, count in job.error_counts.items())
    stage = progress.job.token, job.is_finished, ERRORS in deleted
    try:
        examples, damage = _examples(client, job_id, wanted, stage), None
    except Damaged as error:
        examples, damage = [], str(error)
    earlier = {key: job.origin[key].split(",") for key in _EARLIER_JOBS if key in job.origin}
    return job_page(
        "job.html",
        client,
        progress,
        examples=examples,
        damage=damage,
        retryable=RETRYABLE,
        options=_options(progress.job.options),
        deleted=deleted,
        earlier=earlier,
        existing=existing_jobs(client.store, chain(*earlier.values())),
        live=live,
    )


def job_page(
    template: str, client: Client, progress: JobStats, /, live: bool | None = None, **values: object
) -> Response:
    """A page stops reloading once the job, and its evaluation if it has one, have ended."""
    job = progress.manifest
    evaluation = evaluation_of(client, job)
    if job.is_finished and not (evaluation and evaluation.run.status == "running"):
        live = None
    return html(template, progress=progress, job=job, evaluation=evaluation, live=live, **values)


def _options(options: JobOptions) -> dict[str, str]:
    """The options that shape the job's requests, by their flags, if they were given."""
    given = options.model_dump(mode="json", include=_SHOWN_OPTIONS, exclude_defaults=True)
    return {
        f"--{name.replace('_', '-')}": (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )
        for name, value in given.items()
    }


@lru_cache(maxsize=16)
def _examples(
    client: Client, job_id: str, wanted: tuple[tuple[str, int], ...], stage: Hashable
) -> list[Exchange]:
    """Cached for each `stage` of a job, or a live page would search it every few seconds."""
    progress = JobStats.read(client, job_id)
    texts = search.examples(client, progress.manifest, dict(wanted))
    return exchanges.abridged(client.store, progress.job, texts)
