"""A job's files, as downloads."""

import heapq
import io
from collections.abc import Iterable, Iterator
from itertools import islice

from fastapi import APIRouter
from starlette.responses import Response

from batchmill.jobs.client import Client
from batchmill.jobs.records import Record, parse_record
from batchmill.jobs.results import downloads
from batchmill.jobs.server.dashboard import reading
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Blocks, Download, blocks_of
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, job_key
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store.checksums import checksum_text, verified

TABLE = "results.csv"
_RECORDS_IN_A_BLOCK = 256

router = APIRouter(include_in_schema=False)


@router.get("/jobs/{job_id}/files/{name}")
def download(job_id: str, name: str, service: Served) -> Response:
    """Before the job has ended, a file holds what is done so far."""
    client = service.client
    job = client.status(job_id)
    filename = f"{job.id}_{name}" if job.is_finished else f"{job.id}_partial_{name}"
    if name == TABLE and not reading.deleted_files(client.store, job):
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
        batches = _batched(reading.texts(client, job, name))
        return Download((b"".join(batch) for batch in batches), filename)
    raise ApiError(404, f"The job {job.id!r} has no file {name[:100]!r}.", "not_found")


def _table(client: Client, job: Manifest) -> Blocks:
    from batchmill.jobs.tables.csv_file import csv_blocks  # pyarrow is slow to import
    from batchmill.jobs.tables.table import ResultTable

    def records() -> Iterable[tuple[Record, bytes]]:
        if job.is_finished:
            return downloads.final_records(client.store, job)
        files = (reading.texts(client, job, name) for name in (OUTPUT, ERRORS))
        pairs = (((parse_record(text), text) for text in file) for file in files)
        return heapq.merge(*pairs, key=lambda pair: pair[0]["line"])

    return csv_blocks(ResultTable(client.store, job.id, records, partial=not job.is_finished))


def _batched(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    rest = iter(texts)
    while some := list(islice(rest, _RECORDS_IN_A_BLOCK)):
        yield some
