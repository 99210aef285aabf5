"""Lists jobs, newest first. Unfinished ones are found without a look at those that have ended."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import get_args

from batchmill.jobs.errors import JobNotFound, UnknownFormat, Unreadable, UsageError
from batchmill.jobs.results.waiting import read_status
from batchmill.jobs.services import Services
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import FinalStatus
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.transitions import Status
from batchmill.jobs.store import Store

UNFINISHED = "unfinished"  # stands for each status that is not final
_STATUSES: tuple[str, ...] = get_args(Status)
_UNFINISHED_STATUSES = set(_STATUSES).difference(get_args(FinalStatus))
_JOBS_AT_ONCE = 8


def list_jobs(
    services: Services,
    after: str | None,
    status: str | Collection[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Iterator[Manifest | Unreadable]:
    """The jobs with any of the statuses and all of the labels. Unreadable ones match no filter."""
    store, workers = services.store, services.living_workers()
    statuses, labels = _statuses(status), (metadata or {}).items()

    def describe(entry: tuple[str, str]) -> Manifest | Unreadable | None:
        job_id, token = entry
        try:
            with suppress(UnknownFormat):  # an ended job can do without its job.json
                job = catalog.load(store, job_id)
                if job.token != token or not labels <= job.options.metadata.items():
                    return None
            manifest = read_status(services, job_id, workers)
        except JobNotFound:
            return None
        except UnknownFormat as error:
            return None if statuses or labels else Unreadable.of("job", job_id, error)
        has_status = not statuses or manifest.status in statuses
        return manifest if has_status and labels <= manifest.metadata.items() else None

    def describe_all() -> Iterator[Manifest | Unreadable]:
        start = catalog.Listing.of(catalog.load(store, after)).created_key if after else ""
        index = _active if statuses and statuses <= _UNFINISHED_STATUSES else catalog.created
        entries = index(store, start)
        while batch := list(islice(entries, _JOBS_AT_ONCE)):
            yield from filter(None, store.map(describe, batch))

    return describe_all()


def _statuses(given: str | Collection[str] | None) -> set[str]:
    statuses = {given} if isinstance(given, str) else set(given or ())
    for unknown in sorted(statuses.difference(_STATUSES, [UNFINISHED])):
        known = ", ".join(_STATUSES)
        raise UsageError(f"{unknown[:40]!r} is not a status: use {known} or {UNFINISHED}.")
    return statuses - {UNFINISHED} | _UNFINISHED_STATUSES if UNFINISHED in statuses else statuses


def _active(store: Store, after: str) -> Iterator[tuple[str, str]]:
    """As `catalog.created`, for the jobs that are not yet retired."""
    listings = {listing.created_key: listing for listing, _ in catalog.active(store)}
    return ((listings[key].id, listings[key].token) for key in sorted(listings) if key > after)
