"""Reads a job's records from any line, forwards or backwards, without those on the other side."""

from collections.abc import Generator, Iterator

from batchmill.jobs.client import Client
from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import Record, Recorded, parse_head
from batchmill.jobs.results.downloads import results_so_far
from batchmill.jobs.server.dashboard.line_lists import LineLists
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import ERRORS, OUTPUT, job_key
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.state.shard_files import MissingObject
from batchmill.jobs.store import Store

END = 1 << 62  # beyond any line
_NEAR_BYTES = 256 << 10
_BLOCK_BYTES = 8 << 20

Texts = Generator[bytes, None, None]


def texts(
    client: Client, job: Manifest, name: str, line: int = 1, backwards: bool = False
) -> Texts:
    """The records of one of a job's files, as far as it has come, starting at `line`."""
    if not job.is_finished:
        step = -1 if backwards else 1
        try:
            for number, failed, text in _checkpointed(client.store, job, line, backwards):
                if failed == (name == ERRORS) and (number - line) * step >= 0:
                    line = number + step
                    yield text
            return
        except MissingObject:
            job = _ended(client, job)
    key, size = job_key(job.id, name), job.files[name].bytes
    if backwards:
        yield from _read_backwards(client.store, key, _offset_of(client.store, key, size, line + 1))
    elif stream := client.store.open(key, _offset_of(client.store, key, size, line)):
        with stream:  # the Files API may have deleted the file
            yield from stream


def text_at(client: Client, job: Manifest, line: int) -> bytes | None:
    """The record of one line, whether it is a result or a failure."""
    if not job.is_finished:
        try:
            records = _checkpointed(client.store, job, line, backwards=False)
            found = next((record for record in records if record.number >= line), None)
            return found.text if found and found.number == line else None
        except MissingObject:
            job = _ended(client, job)
    for name in (OUTPUT, ERRORS):
        following = texts(client, job, name, line)
        text = next(following, None)
        following.close()
        if text and head_of(text, job_key(job.id, name))["line"] == line:
            return text
    return None


def head_of(text: bytes, where: str) -> Record:
    try:
        return parse_head(text)
    except ValueError:
        raise damaged(where) from None


def damaged(where: str) -> Damaged:
    return Damaged(f"{where} is damaged. `results --partial` fetches what is left of it.")


def deleted_files(store: Store, job: Manifest) -> list[str]:
    sizes = ((name, facts.bytes) for name, facts in job.files.items())
    return [name for name, size in sizes if not store.exists(job_key(job.id, name), size)]


def _checkpointed(store: Store, job: Manifest, line: int, backwards: bool) -> Iterator[Recorded]:
    """An unfinished job's records, from the section that holds `line`."""
    section = LineLists(store, catalog.load(store, job.id)).section_of(line)
    return results_so_far(store, job.id)[1].starting_at(section, backwards)


def _ended(client: Client, job: Manifest) -> Manifest:
    """A job's checkpoints are deleted when it ends, which it may do while they are read."""
    job = client.status(job.id)
    if not job.is_finished:
        raise MissingObject(f"Some records of the job {job.id!r} are missing.")
    return job


def _offset_of(store: Store, key: str, size: int, line: int) -> int:
    """Bisects a file that is in input order, for the first record from `line` on."""
    if not 1 < line < END:
        return 0 if line <= 1 else size
    low, high = 0, size
    while high - low > _NEAR_BYTES:
        middle = (low + high) // 2
        stream = store.open(key, middle)
        if stream is None:
            return 0
        with stream:
            start = middle + len(stream.readline())
            text = stream.readline()
        try:
            is_before = parse_head(text)["line"] <= line
        except ValueError:  # the end of the file, or damage
            is_before = False
        low, high = (start, high) if is_before else (low, middle)
    if stream := store.open(key, low):
        with stream:
            for text in stream:
                if head_of(text, key)["line"] >= line:
                    break
                low += len(text)
    return low


def _read_backwards(store: Store, key: str, end: int) -> Texts:
    """The lines before byte `end`. Blocks start small, as most pages need only the first."""
    size, unfinished = _NEAR_BYTES, b""
    while end and (stream := store.open(key, start := max(end - size, 0))):
        with stream:
            lines = (stream.read(end - start) + unfinished).splitlines(keepends=True)
        unfinished = lines.pop(0) if start and lines else b""
        yield from reversed(lines)
        end, size = start, min(2 * size, _BLOCK_BYTES)
