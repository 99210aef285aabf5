"""Finds a few of a job's records, without reading all of them."""

import time
from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import dropwhile

from batchmill.jobs.client import Client
from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import Record, parse_record
from batchmill.jobs.results.downloads import results_so_far
from batchmill.jobs.state.job import ERRORS, job_key
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.shard_files import MissingObject
from batchmill.jobs.store import Store

PAGE_RECORDS = 25
_SEARCH_SECONDS = 2.0
_NEAR_BYTES = 256 << 10


def texts(client: Client, job: Manifest, name: str, line: int = 1) -> Generator[bytes, None, None]:
    """The lines of one of a job's files, as far as it has come, from `line` or a little before."""
    if not job.is_finished:
        last = line - 1
        try:
            for number, failed, text in results_so_far(client.store, job.id)[1]:
                if failed == (name == ERRORS) and number > last:
                    last = number
                    yield text
        except MissingObject:  # it has ended meanwhile, and its checkpoints are gone
            job = client.status(job.id)
            if not job.is_finished:
                raise
            rest = texts(client, job, name, last + 1)
            yield from dropwhile(lambda text: parse_record(text)["line"] <= last, rest)
        return
    key = job_key(job.id, name)
    start = _offset_before(client.store, key, job.files[name].bytes, line)
    if stream := client.store.open(key, start):  # the Files API may have deleted it
        with stream:
            yield from stream


def page(
    client: Client, job: Manifest, name: str, line: int, code: str | None
) -> tuple[list[Record], int | None]:
    """Records, and the next page's first line. A search for a rare `code` stops after a while."""
    found: list[Record] = []
    deadline = None
    with closing(texts(client, job, name, line)) as lines:
        for record in (_parse(text, job, name) for text in lines):
            if record["line"] < line:
                continue
            is_wanted = code is None or _code_of(record) == code
            is_late = deadline is not None and time.monotonic() > deadline
            if is_late or (is_wanted and len(found) == PAGE_RECORDS):
                return found, record["line"]
            if is_wanted:
                found.append(record)
            deadline = deadline or time.monotonic() + _SEARCH_SECONDS
    return found, None


def examples(client: Client, job: Manifest, counts: Mapping[str, int]) -> dict[str, list[Record]]:
    """The first so many failures of each code, or as many as a short search finds."""
    found: dict[str, list[Record]] = {code: [] for code in counts}
    wanted = dict(counts)
    deadline = None
    with closing(texts(client, job, ERRORS)) as lines:
        while any(wanted.values()) and (text := next(lines, None)):
            record = _parse(text, job, ERRORS)
            if wanted.get(code := _code_of(record)):
                wanted[code] -= 1
                found[code].append(record)
            deadline = deadline or time.monotonic() + _SEARCH_SECONDS
            if time.monotonic() > deadline:
                break
    return found


def deleted_files(store: Store, job: Manifest) -> list[str]:
    sizes = ((name, facts.bytes) for name, facts in job.files.items())
    return [name for name, size in sizes if not store.exists(job_key(job.id, name), size)]


def _offset_before(store: Store, key: str, size: int, line: int) -> int:
    """Bisects a file that is in input order, for the start of a record not long before `line`."""
    low, high = 0, size
    while line > 1 and high - low > _NEAR_BYTES:
        middle = (low + high) // 2
        stream = store.open(key, middle)
        if stream is None:
            break
        with stream:
            start = middle + len(stream.readline())
            text = stream.readline()
        try:
            is_before = parse_record(text)["line"] <= line
        except ValueError:  # the end of the file, or damage
            is_before = False
        low, high = (start, high) if is_before else (low, middle)
    return low


def _code_of(record: Record) -> str:
    return record["error"]["code"] if record["error"] else ""


def _parse(text: bytes, job: Manifest, name: str) -> Record:
    try:
        return parse_record(text)
    except ValueError:
        raise Damaged(
            f"{job_key(job.id, name)} is damaged. `results --partial` fetches what is left of it."
        ) from None
