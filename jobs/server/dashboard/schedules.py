"""The pages of schedules."""

import time
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from fastapi import APIRouter
from starlette.responses import Response

from batchmill.jobs.errors import Unreadable
from batchmill.jobs.schedules import cron, registry
from batchmill.jobs.schedules.registry import Firing, RunStatus, Schedule
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.templates import html
from batchmill.jobs.store import Store

_RUNS_SHOWN = 5
_OVERDUE_SECONDS = 180
_MOST_COUNTED = 1000

router = APIRouter(include_in_schema=False)


class Shown(NamedTuple):
    schedule: Schedule
    runs: list[tuple[Firing, RunStatus]]
    overdue: int  # due times that no tick has come for, up to `_MOST_COUNTED`


@router.get("/schedules")
def schedules(service: Served, expand: str = "") -> Response:
    """The schedule called `expand` shows all the runs that it remembers."""
    store = service.client.store
    found = registry.listing(store)
    readable = [each for each in found if isinstance(each, Schedule)]
    return html(
        "schedules.html",
        schedules=store.map(partial(_shown, store, expand), readable),
        unreadable=[each for each in found if isinstance(each, Unreadable)],
        local_time=cron.local_time,
        most_counted=_MOST_COUNTED,
    )


def _shown(store: Store, expand: str, schedule: Schedule) -> Shown:
    runs = schedule.runs if schedule.name == expand else schedule.runs[:_RUNS_SHOWN]
    statuses = store.map(partial(registry.status_of, store), runs)
    return Shown(schedule, list(zip(runs, statuses, strict=True)), _overdue(schedule))


def _overdue(schedule: Schedule) -> int:
    now = time.time()
    if schedule.next_at is None or schedule.next_at > now - _OVERDUE_SECONDS:
        return 0
    later = cron.due_times(schedule.cron, schedule.timezone, schedule.next_at)
    passed = takewhile(lambda moment: moment <= now, later)
    return 1 + sum(1 for _ in islice(passed, _MOST_COUNTED - 1))
