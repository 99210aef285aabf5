"""Finds the requests behind a few records."""

from collections.abc import Collection
from functools import partial

import orjson

from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.errors import Damaged, UnknownFormat
from batchmill.jobs.records import Line
from batchmill.jobs.server.dashboard.line_lists import LineLists
from batchmill.jobs.state import catalog, shard_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store

_RETRIES_FOLLOWED = 3


def requests_of(store: Store, job: Job, lines: set[int]) -> dict[int, Line]:
    """A retry holds only the requests that it ran again. The others are with its original."""
    found = _search(store, job, lines)
    for _ in range(_RETRIES_FOLLOWED):
        try:
            original = catalog.find(store, job.origin.get("retry_of", ""))
        except UnknownFormat:
            break
        if len(found) == len(lines) or not original or job.digest != f"retry of {original.token}":
            break
        job = original
        found |= _search(store, job, lines - found.keys())
    return found


def prompt_parts(request: Line | None) -> list[TextPart]:
    if request and (endpoint := ENDPOINTS.get(request.url)):
        return endpoint.prompt_parts(orjson.loads(request.body))
    return []


def _search(store: Store, job: Job, lines: set[int]) -> dict[int, Line]:
    shards = LineLists(store, job).shards_of(lines)
    found = store.map(partial(_lines_in, store, job, lines), shards)
    return {line.number: line for some in found for line in some}


def _lines_in(store: Store, job: Job, wanted: Collection[int], shard: int) -> list[Line]:
    try:
        return [line for line in shard_files.read_shard(store, job, shard) if line.number in wanted]
    except Damaged:  # its records can be shown all the same
        return []
