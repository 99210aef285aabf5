"""The pages of schedules and evaluations."""

import time
from io import BytesIO
from itertools import islice

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

from batchmill.jobs.errors import Unreadable
from batchmill.jobs.evaluation.execution.waiting import waiting_reasons
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.schedules import registry
from batchmill.jobs.server.dashboard.pages import PAGE_ROWS
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.guard import REPORT_POLICY
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Download, blocks_of
from batchmill.jobs.server.templates import html

_RUNS_SHOWN = 5
_OVERDUE_SECONDS = 180
_WAY_BACK = b'<p><a href="/evaluations">&larr; Evaluations</a></p>'  # a report stands alone

router = APIRouter(include_in_schema=False)


@router.get("/schedules")
def schedules(service: Served) -> Response:
    store = service.client.store

    def with_runs(schedule: registry.Schedule) -> object:
        latest = schedule.runs[:_RUNS_SHOWN]
        return schedule, [(run, registry.status_of(store, run).status) for run in latest]

    found = registry.listing(store)
    readable = [each for each in found if isinstance(each, registry.Schedule)]
    return html(
        "schedules.html",
        schedules=store.map(with_runs, readable),
        unreadable=[each for each in found if isinstance(each, Unreadable)],
        overdue_at=time.time() - _OVERDUE_SECONDS,
    )


@router.get("/evaluations")
def evaluations(service: Served, after: str = "") -> Response:
    found = list(islice(runs.recent(service.client.store, after), PAGE_ROWS + 1))
    cursor = found[PAGE_ROWS - 1].cursor if len(found) > PAGE_ROWS else None
    reasons = waiting_reasons(service.client, [run.id for run in found if run.status == "running"])
    return html(
        "evaluations.html", runs=found[:PAGE_ROWS], reasons=reasons, after=after, next=cursor
    )


@router.get("/evaluations/{run_id}")
def report(run_id: str, service: Served) -> Response:
    if page := runs.page(service.client.store, run_id):
        page = page.replace(b"<body>", b"<body>" + _WAY_BACK, 1)
        return HTMLResponse(page, headers={"content-security-policy": REPORT_POLICY})
    raise _no_report(run_id)


@router.get("/evaluations/{run_id}/report.json")
def report_data(run_id: str, service: Served) -> Response:
    if found := runs.report(service.client.store, run_id):
        return Download(blocks_of(BytesIO(found.encode())), f"{run_id}_report.json")
    raise _no_report(run_id)


def _no_report(run_id: str) -> ApiError:
    return ApiError(404, f"No evaluation {run_id[:200]!r} has a report.", "not_found")
