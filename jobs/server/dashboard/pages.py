"""The pages about the whole service."""

from itertools import islice

from fastapi import APIRouter
from starlette.responses import Response

from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.errors import JobNotFound, UnknownFormat, Unreadable
from batchmill.jobs.server.dashboard.evaluations import runs_of
from batchmill.jobs.server.progress import JobStats, unfinished
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.templates import PAGE_ROWS, html
from batchmill.jobs.state import catalog
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.waiting_reason import why_unserved
from batchmill.jobs.webhooks import outbox

_REJECTIONS = 5

router = APIRouter(include_in_schema=False)


@router.get("/")
def jobs(service: Served, after: str = "", live: bool = True) -> Response:
    """Unfinished jobs come first, however old they are."""
    client = service.client
    unreadable = [] if after else list(find_damage(client.store))

    def with_speed(manifest: Manifest) -> JobStats | None:
        try:
            return JobStats(catalog.load(client.store, manifest.id), manifest)
        except UnknownFormat as error:
            unreadable.append(Unreadable.of("job", manifest.id, error))
        except JobNotFound:
            pass
        return None

    running = [] if after else unfinished(client)
    shown = {stats.job.id for stats in running}
    ended: list[Manifest] = []
    for job in client.listing(after or None):
        if isinstance(job, Unreadable):
            unreadable.append(job)
        elif job.is_finished and job.id not in shown:
            ended.append(job)
            if len(ended) > PAGE_ROWS:
                break
    finished = list(filter(None, client.store.map(with_speed, ended[:PAGE_ROWS])))
    events = outbox.read(client.store)
    unreadable += events.damage()
    return html(
        "jobs.html",
        running=running,
        runs=runs_of(client.store, ended[:PAGE_ROWS]),
        ended=finished,
        unreadable=list(dict.fromkeys(unreadable)),
        store=client.store.address,
        webhook=events,
        after=after,
        next=ended[PAGE_ROWS - 1].id if len(ended) > PAGE_ROWS else None,
        workers=client.workers(),
        rejections=[] if after else list(islice(client.rejections(), _REJECTIONS)),
        live=None if after else live,
    )


@router.get("/workers")
def workers(service: Served, live: bool = True) -> Response:
    living = service.client.workers()
    unserved = why_unserved(service.client.store, living)
    return html("workers.html", workers=living, unserved=unserved, live=live)
