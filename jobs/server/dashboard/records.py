"""The pages of a job's records: lists of them, one line in full, and the search for a custom_id."""

from io import BytesIO
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query
from pydantic import PositiveInt
from starlette.responses import RedirectResponse, Response

from batchmill.jobs.client import Client
from batchmill.jobs.server.dashboard import exchanges, reading, search
from batchmill.jobs.server.dashboard.jobs import job_page
from batchmill.jobs.server.dashboard.search import Filter
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Download, blocks_of
from batchmill.jobs.state.job import ERRORS, OUTPUT

router = APIRouter(include_in_schema=False)
FirstLine = Annotated[int, Query(alias="from", ge=1)]
LastLine = PositiveInt | Literal["end"] | None
LineNumber = Annotated[int, Path(ge=1)]


@router.get("/jobs/{job_id}/results")
def results(
    job_id: str,
    service: Served,
    line: FirstLine = 1,
    to: LastLine = None,
    finish_reason: str = "",
    custom_id: str = "",
) -> Response:
    wanted = Filter(finish_reason=finish_reason, custom_id=custom_id)
    return _records(service.client, job_id, OUTPUT, wanted, line, to)


@router.get("/jobs/{job_id}/failures")
def failures(
    job_id: str,
    service: Served,
    line: FirstLine = 1,
    to: LastLine = None,
    code: str = "",
    custom_id: str = "",
) -> Response:
    return _records(service.client, job_id, ERRORS, Filter(code, custom_id=custom_id), line, to)


@router.get("/jobs/{job_id}/find")
def find(job_id: str, service: Served, custom_id: str, line: FirstLine = 1) -> Response:
    client = service.client
    progress = JobStats.read(client, job_id)
    found = search.find(client.store, progress.job, custom_id, line)
    if len(found.lines) == 1 and found.resume_at is None:
        return RedirectResponse(f"/jobs/{job_id}/lines/{found.lines[0]}", 303)
    return job_page("find.html", client, progress, custom_id=custom_id, line=line, found=found)


@router.get("/jobs/{job_id}/lines/{line}")
def one_line(job_id: str, line: LineNumber, service: Served) -> Response:
    client = service.client
    progress = JobStats.read(client, job_id)
    text = reading.text_at(client, progress.manifest, line)
    return job_page(
        "line.html",
        client,
        progress,
        line=line,
        exchange=text and exchanges.whole(client.store, progress.job, text),
        is_deleted=not text and reading.deleted_files(client.store, progress.manifest),
    )


@router.get("/jobs/{job_id}/lines/{line}/record.json")
def one_record(job_id: str, line: LineNumber, service: Served) -> Response:
    if text := reading.text_at(service.client, service.client.status(job_id), line):
        return Download(blocks_of(BytesIO(text)), f"{job_id}_line_{line}.json", len(text))
    raise ApiError(404, f"The job {job_id!r} has no record for line {line}.", "not_found")


def _records(
    client: Client, job_id: str, name: str, wanted: Filter, line: int, to: LastLine
) -> Response:
    progress = JobStats.read(client, job_id)
    job, backwards = progress.manifest, to is not None
    line = reading.END if to == "end" else to or line
    page = search.page(client, job, name, wanted, line, backwards)
    if backwards:
        previous, following = page.resume_at, line + 1 if line < reading.END else None
    else:
        previous, following = line - 1, page.resume_at
    return job_page(
        "records.html",
        client,
        progress,
        tab="results" if name == OUTPUT else "failures",
        exchanges=exchanges.abridged(client.store, progress.job, page.texts, wanted.finish_reason),
        is_deleted=not page.texts and name in reading.deleted_files(client.store, job),
        filter=wanted.query(),
        backwards=backwards,
        stopped_at=page.resume_at if page.is_cut_short else None,
        previous=previous,
        following=following,
    )
