"""Reads a job's shards, checkpoints and line lists, and checks each against its checksum.

The checksums are in job.json and in the checkpoints' names, so the first release can still read
the objects themselves. What that release wrote has no checksum, and is checked row by row.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar

import orjson

from batchmill.jobs import records
from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import Line, Recorded
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.row_files import restore_rows
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum
from batchmill.jobs.store.versioned import new_token

CHECKPOINT_NAME = re.compile(r"^[0-9a-z-]+$")
_NAME_WITH_CHECKSUM = re.compile(r"[^-]*-([0-9]+-[0-9a-f]{16})")
_READS_AT_ONCE = 8
_BYTES_AT_ONCE = 64 << 20
_SHARD_REMEDY = (
    " The job needs it: restore it, or submit the same input under the same id, or cancel the job."
)

T = TypeVar("T")


class MissingObject(Damaged):
    """Part of a job is not in the store."""


def sections(job: Job) -> Iterator[tuple[int, range]]:
    """Each section's index and shards."""
    start = 0
    for index, section in enumerate(job.sections):
        yield index, range(start, start + section.shard_count)
        start += section.shard_count


def line_count(job: Job, section: int, shards: range) -> int:
    return job.sections[section].settled_lines + sum(job.shards[shard].lines for shard in shards)


def read_shard(store: Store, job: Job, shard: int) -> list[Line]:
    def parse(data: bytes) -> list[Line]:
        lines = list(records.unpack_lines(data))
        numbers = {line.number for line in lines if isinstance(line.number, int)}
        if not len(lines) == len(numbers) == job.shards[shard].lines:
            raise ValueError("some lines are missing or doubled")
        return lines

    def check_rows(data: bytes) -> None:
        for line in records.unpack_lines(data):
            orjson.loads(line.body)
            if line.url not in job.endpoints and not job.is_stand_in:
                raise ValueError("the job has no such endpoint")

    key = job.shard_key(shard)
    return _read(store, key, job.checksum_of(key), parse, check_rows, _SHARD_REMEDY)


def read_optional(store: Store, job: Job, key: str) -> bytes:
    """An object that a job has only if it lists its checksum."""
    expected = job.checksum_of(key)
    return _read(store, key, expected, bytes) if expected else b""


def pack_kept(requests: Iterable[tuple[Line, int]]) -> bytes:
    """The requests behind the results that a retry keeps, each after its model's index."""
    return b"".join(b"%d\t%b" % (model, records.pack_lines([line])) for line, model in requests)


def read_requests(
    store: Store, job: Job, section: int, shards: range
) -> Iterator[tuple[Line, int, bytes]]:
    """Each request of a section that can still be read, with its model and a key to sort it by."""
    with suppress(Damaged):
        for row in read_optional(store, job, job.kept_key(section)).split(b"\n")[:-1]:
            model, _, rest = row.partition(b"\t")
            yield next(records.unpack_lines(rest + b"\n")), int(model), b""
    for shard in shards:
        with suppress(Damaged):
            for place, line in enumerate(read_shard(store, job, shard)):
                yield line, job.shards[shard].model, b"%08d %08d" % (shard, place)


def read_checkpoint(store: Store, job: Job, shard: int, name: str) -> Iterator[Recorded]:
    key = job.checkpoint_key(shard, name)
    return _read(store, key, _checksum_in(name), records.unpack_records, _check_records)


def read_settled(store: Store, job: Job, section: int) -> Iterator[Recorded]:
    """The records that a section had at submission."""
    key = job.settled_key(section)
    return _read(store, key, job.checksum_of(key), records.unpack_records, _check_records)


def read_line_list(store: Store, job: Job, section: int) -> dict[int, tuple[Line, int | None]]:
    """Each line of a section by its number, with its shard, or None if it was settled at intake."""
    return {row[0]: (Line(*row[:3]), row[3]) for row in read_line_rows(store, job, section)}


def read_line_rows(store: Store, job: Job, section: int) -> Sequence[Sequence[Any]]:
    """The number, custom_id, source and shard of each line of a section, in no order.

    Without a whole list they are read from the shards and records, and damaged ones are left out.
    """
    key = job.line_list_key(section)
    with suppress(Damaged):
        if expected := job.checksum_of(key):
            rows: list[list[Any]] = _read(store, key, expected, orjson.loads)
            return rows

    def lines_of(shard: int | None) -> list[tuple[Line, int | None]]:
        with suppress(Damaged):
            if shard is not None:
                return [(Line(*line[:3]), shard) for line in read_shard(store, job, shard)]
            if job.sections[section].settled_lines:
                settled = read_settled(store, job, section)
                return [(Line.of(records.parse_head(record.text)), None) for record in settled]
        return []

    found = store.map(lines_of, [None, *dict(sections(job))[section]])
    return [(*line[:3], shard) for lines in found for line, shard in lines]


def checkpoint_name(data: bytes) -> str:
    """No name is used twice, since a write that seemed to fail may still land."""
    return f"{new_token()}-{checksum(data)}"


def few_at_a_time(checkpoints: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    """Groups of shards and checkpoint names that may be in memory together."""
    group: list[tuple[int, str]] = []
    for checkpoint in checkpoints:
        size = sum(_length_in(name) for _, name in (*group, checkpoint))
        if len(group) == _READS_AT_ONCE or size > _BYTES_AT_ONCE:
            yield group
            group = []
        group.append(checkpoint)
    yield group


def stored_checkpoints(store: Store, job: Job, shard: int) -> list[str]:
    """The names of all the shard's checkpoints, whether or not a lease lists them."""
    prefix = job.checkpoint_key(shard, "")
    entries = store.entries(job.work_key("records/"), prefix)
    ours = takewhile(lambda entry: entry.key.startswith(prefix), entries)
    names = (entry.key.removeprefix(prefix) for entry in ours)
    return list(filter(CHECKPOINT_NAME.fullmatch, names))


def damaged_shards(store: Store, job: Job) -> dict[int, Damaged]:
    """Find the shards that cannot be read, by reading the job's whole input."""

    def damage_of(shard: int) -> Damaged | None:
        try:
            read_shard(store, job, shard)
        except Damaged as damage:
            return damage.with_traceback(None)
        return None

    found = store.map(damage_of, range(len(job.shards)))
    return {shard: damage for shard, damage in enumerate(found) if damage}


def check_input(store: Store, job: Job) -> None:
    """Raise Damaged unless an unfinished job can still give every line its own record."""
    for damage in damaged_shards(store, job).values():
        raise damage
    for section, part in enumerate(job.sections):
        if part.settled_lines:
            read_settled(store, job, section)


def restore_shards(store: Store, job: Job, resubmitted: Job) -> None:
    """Replace damaged shards and rows with those of a second submission of the same input."""
    restore_rows(store, job, resubmitted)
    for shard in damaged_shards(store, job):
        key, found = job.shard_key(shard), store.get(resubmitted.shard_key(shard))
        if found and checksum(found.data) == job.checksum_of(key):
            store.put(key, found.data)


def _read(
    store: Store,
    key: str,
    expected: str | None,
    parse: Callable[[bytes], T],
    check_rows: Callable[[bytes], None] = lambda _: None,
    remedy: str = "",
) -> T:
    """Read and parse an object. One without a checksum must pass `check_rows` instead."""
    found = store.get(key)
    if found is None:
        raise MissingObject(f"{store.address}/{key} has been deleted.{remedy}")
    with suppress(ValueError, TypeError):
        if expected is None:
            check_rows(found.data)
        if expected in (None, checksum(found.data)):
            return parse(found.data)
    raise Damaged(f"{store.address}/{key} is damaged.{remedy}")


def _checksum_in(name: str) -> str | None:
    found = _NAME_WITH_CHECKSUM.fullmatch(name)
    return found[1] if found else None


def _length_in(name: str) -> int:
    return int((_checksum_in(name) or "0").partition("-")[0])


def _check_records(data: bytes) -> None:
    if not data:
        raise ValueError("it is empty")
    for number, failed, text in records.unpack_records(data):
        record = records.parse_record(text)
        if (record["line"], record["error"] is not None) != (number, failed):
            raise ValueError("a record is not the one that its row announces")
