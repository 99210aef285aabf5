"""The pages of one job, and its downloads."""

import heapq
import io
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Annotated

import orjson
from fastapi import APIRouter, Query
from starlette.responses import Response

from batchmill.jobs.client import Client
from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import RETRYABLE
from batchmill.jobs.results import downloads, export
from batchmill.jobs.server.dashboard import browse
from batchmill.jobs.server.dashboard.exchanges import Exchange, exchanges
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Blocks, Download, blocks_of
from batchmill.jobs.server.templates import html
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, job_key
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store.checksums import checksum_text, verified

TABLE = "results.csv"
_EXAMPLES = 3
_RECORDS_IN_A_BLOCK = 256

router = APIRouter(include_in_schema=False)
FirstLine = Annotated[int, Query(alias="from", ge=1)]


@router.get("/jobs/{job_id}")
def overview(job_id: str, service: Served, live: bool = True) -> Response:
    client = service.client
    progress = JobStats.read(client, job_id)
    job = progress.manifest
    deleted = browse.deleted_files(client.store, job)
    wanted = tuple((code, min(count, _EXAMPLES)) for code, count in job.error_counts.items())
    stage = progress.job.token, job.is_finished, ERRORS in deleted
    try:
        examples, damage = _examples(client, job_id, wanted, stage), None
    except Damaged as error:
        examples, damage = {code: [] for code in job.error_counts}, str(error)
    return html(
        "job.html",
        progress=progress,
        job=job,
        examples=examples,
        damage=damage,
        retryable=RETRYABLE,
        deleted=deleted,
        live=None if job.is_finished else live,
    )


@router.get("/jobs/{job_id}/results")
def results(job_id: str, service: Served, line: FirstLine = 1) -> Response:
    return _records(service.client, job_id, OUTPUT, line, None)


@router.get("/jobs/{job_id}/failures")
def failures(job_id: str, service: Served, line: FirstLine = 1, code: str = "") -> Response:
    return _records(service.client, job_id, ERRORS, line, code or None)


@router.get("/jobs/{job_id}/files/{name}")
def download(job_id: str, name: str, service: Served) -> Response:
    """Before the job has ended, a file holds what is done so far."""
    client = service.client
    job = client.status(job_id)
    filename = f"{job.id}_{name}" if job.is_finished else f"{job.id}_partial_{name}"
    if name == TABLE and not browse.deleted_files(client.store, job):
        return Download(_table(client, job), filename)
    if name in (OUTPUT, ERRORS, MANIFEST) and job.is_finished:
        key = job_key(job.id, name)
        if stream := client.store.open(key):
            if name == MANIFEST:
                return Download(blocks_of(stream), filename)
            facts = job.files[name]
            stream = verified(stream, checksum_text(facts.bytes, facts.sha256), key)
            return Download(blocks_of(stream), filename, facts.bytes)
    elif name == MANIFEST:
        return Download(blocks_of(io.BytesIO(job.encode())), filename)
    elif name in (OUTPUT, ERRORS):
        batches = _batched(browse.texts(client, job, name))
        return Download((b"".join(batch) for batch in batches), filename)
    raise ApiError(404, f"The job {job.id!r} has no file {name[:100]!r}.", "not_found")


@lru_cache(maxsize=16)
def _examples(
    client: Client, job_id: str, wanted: tuple[tuple[str, int], ...], stage: Hashable
) -> dict[str, list[Exchange]]:
    """Cached for each `stage` of a job, or a live page would search it every few seconds."""
    progress = JobStats.read(client, job_id)
    examples = browse.examples(client, progress.manifest, dict(wanted))
    shown = exchanges(client.store, progress.job, list(chain(*examples.values())))
    return {code: [shown[record["line"]] for record in some] for code, some in examples.items()}


def _records(client: Client, job_id: str, name: str, line: int, code: str | None) -> Response:
    progress = JobStats.read(client, job_id)
    job = progress.manifest
    records, next_line = browse.page(client, job, name, line, code)
    return html(
        "records.html",
        progress=progress,
        job=job,
        tab="results" if name == OUTPUT else "failures",
        exchanges=exchanges(client.store, progress.job, records).values(),
        is_deleted=name in browse.deleted_files(client.store, job),
        line=line,
        next_line=next_line,
        code=code,
    )


def _table(client: Client, job: Manifest) -> Blocks:
    records: Iterable[bytes]
    if job.is_finished:
        records = (text for _, text in downloads.final_records(client.store, job))
    else:
        files = (browse.texts(client, job, name) for name in (OUTPUT, ERRORS))
        records = heapq.merge(*files, key=lambda text: orjson.loads(text)["line"])
    header = _as_csv([])
    yield header
    for some in _batched(records):
        yield _as_csv(some).removeprefix(header)


def _as_csv(records: list[bytes]) -> bytes:
    table = io.StringIO(newline="")
    export.write_csv(records, (), table)
    return table.getvalue().encode()


def _batched(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    rest = iter(texts)
    while some := list(islice(rest, _RECORDS_IN_A_BLOCK)):
        yield some
