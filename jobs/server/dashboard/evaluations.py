"""The pages of evaluations, and the links between them and their jobs."""

from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from itertools import islice
from typing import NamedTuple

from fastapi import APIRouter
from starlette.responses import HTMLResponse, RedirectResponse, Response

from batchmill.jobs.client import Client
from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.execution.waiting import waiting_reasons
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.reports.report import RunSummary
from batchmill.jobs.evaluation.views.page import render_page
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.guard import REPORT_POLICY
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Download, blocks_of
from batchmill.jobs.server.templates import PAGE_ROWS, html, render
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import VIA_EVALUATION
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store

router = APIRouter(include_in_schema=False)


class Evaluation(NamedTuple):
    """A run, as the pages of its jobs show it."""

    run: RunSummary
    jobs: dict[str, str]
    waiting_reason: str | None


@router.get("/evaluations")
def evaluations(service: Served, after: str = "", live: bool = True) -> Response:
    store = service.client.store
    found = list(islice(runs.recent(store, after), PAGE_ROWS + 1))
    shown, cursor = found[:PAGE_ROWS], found[PAGE_ROWS - 1].cursor if found[PAGE_ROWS:] else None
    existing = existing_jobs(store, [run.job for run in shown])
    reasons = waiting_reasons(service.client, [run.id for run in shown if run.status == "running"])
    return html(
        "evaluations.html",
        runs=shown,
        reasons=reasons,
        existing=existing,
        after=after,
        next=cursor,
        live=None if after else live,
    )


@router.get("/evaluations/{run_id}")
def report(run_id: str, service: Served) -> Response:
    """The page is made afresh, as the stored one links to files as if they lay beside it."""
    store = service.client.store
    is_active = runs.is_active(store, run_id)  # asked first, as the run may end meanwhile
    if found := runs.report(store, run_id):
        links = render("report_links.html", run=found, jobs=_jobs_of(store, found.summary()))
        page = render_page(found, f"/evaluations/{run_id}/").encode(errors="replace")
        page = page.replace(b"<body>", b"<body>" + links, 1)
        return HTMLResponse(page, headers={"content-security-policy": REPORT_POLICY})
    if is_active and existing_jobs(store, [run_id]):
        return RedirectResponse(f"/jobs/{run_id}", 303)
    raise _no_report(run_id)


@router.get("/evaluations/{run_id}/report.json")
def report_data(run_id: str, service: Served) -> Response:
    if found := runs.report(service.client.store, run_id):
        return Download(blocks_of(BytesIO(found.encode())), f"{run_id}_report.json")
    raise _no_report(run_id)


@router.get("/evaluations/{run_id}/items/{model}/{file}")
def items(run_id: str, model: str, file: str, service: Served) -> Response:
    run, name = runs.find(service.client.store, run_id), f"items/{model}/{file}"
    if run is None:
        raise _no_report(run_id)
    if name in run.outcome_names() and (stream := run.store.open(run.folder + name)):
        return Download(blocks_of(stream), f"{run_id}_{model}_{file}")
    raise ApiError(404, f"The evaluation {run_id!r} has no file {name[:200]!r}.", "not_found")


def evaluation_of(client: Client, job: Manifest) -> Evaluation | None:
    run = runs_of(client.store, [job]).get(job.id)
    if run is None:
        return None
    is_held_up = job.is_finished and run.status == "running"  # else the job gives its own reason
    reason = waiting_reasons(client, [run.id]).get(run.id) if is_held_up else None
    return Evaluation(run, _jobs_of(client.store, run), reason)


def runs_of(store: Store, jobs: Iterable[Manifest]) -> dict[str, RunSummary]:
    """The evaluation that each job belongs to, if any, by the job's id."""

    def read(job: Manifest) -> RunSummary | None:
        run_id = job.origin.get("evaluation", job.id)  # a judge's job has an id of its own
        with suppress(UnknownFormat):  # the job can be shown all the same
            active = queued.read_active_run(store, run_id)  # read first, as it may end meanwhile
            if found := runs.report(store, run_id):
                return found.summary()
            return active.start if active else None
        return None

    ours = [job for job in jobs if job.origin.get("via") == VIA_EVALUATION]
    return {job.id: run for job, run in zip(ours, store.map(read, ours), strict=True) if run}


def existing_jobs(store: Store, ids: Iterable[str | None]) -> set[str]:
    """Those of the jobs that have not been deleted, and so may be linked to."""

    def if_there(job_id: str) -> str | None:
        with suppress(UnknownFormat):  # its page says what is wrong with it
            if catalog.find(store, job_id) is None:
                return None
        return job_id

    return set(filter(None, store.map(if_there, filter(None, ids))))


def _jobs_of(store: Store, run: RunSummary) -> dict[str, str]:
    """The names of the links to a run's jobs, by their ids."""
    judges = queued.judge_job_id(run.id)
    names = {run.job: "Job", judges: "Judge's job"} if run.job else {}
    existing = existing_jobs(store, names)
    return {job_id: name for job_id, name in names.items() if job_id in existing}


def _no_report(run_id: str) -> ApiError:
    return ApiError(404, f"No evaluation {run_id[:200]!r} has a report.", "not_found")
