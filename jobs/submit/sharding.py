"""Writes a job's shards into the store, a section at a time. Nobody sees them before the commit."""

import datetime
import math
import time
from collections import defaultdict
from contextlib import AbstractContextManager, suppress

import orjson

from batchmill.jobs.errors import StoreError
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import Line, Problem, Recorded, failure, pack_lines, pack_records
from batchmill.jobs.reuse.repeats import RepeatFinder
from batchmill.jobs.state import catalog, shard_files
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import Job, JobModel, Section, Shard
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum
from batchmill.jobs.store.versioned import new_token
from batchmill.jobs.submit.rows import RowWriter

SECTION_LINES = 50_000
SECTION_BYTES = 32 << 20
SHARD_BYTES = 8 << 20


class Staging(AbstractContextManager["Staging"]):
    """Takes lines in input order. An exception within its block removes what it wrote."""

    def __init__(
        self, store: Store, job_id: str, options: JobOptions, origin: dict[str, str]
    ) -> None:
        self._store = store
        self.job = Job(
            id=job_id,
            token=new_token(),
            digest="",
            created_at=round(time.time(), 3),
            expires_at=None,
            date=options.date or datetime.date.today(),
            options=options.model_copy(update={"priority": "normal"}),
            priority=options.priority,
            origin=origin,
            endpoints=[],
            models=[],
            sections=[],
            shards=[],
            total=0,
            settled=Counts(),
        )
        self.rows = RowWriter(store, self.job)
        # By model: the sort key, the shared digest and the line.
        self._requests: defaultdict[int, list[tuple[bytes, bytes, Line]]] = defaultdict(list)
        self._repeats = RepeatFinder()
        self._kept: list[tuple[Line, int]] = []
        self._settled: list[Recorded] = []
        self._line_list: list[tuple[object, ...]] = []  # as `read_line_list` reads it
        self._lines = self._bytes = 0

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self.job.checksums:
            with suppress(StoreError):  # then `tick` sweeps it
                catalog.discard(self._store, catalog.Listing.of(self.job))

    def model_index(self, model: JobModel) -> int:
        if model not in self.job.models:
            self.job.models.append(model)
        return self.job.models.index(model)

    def add_request(self, line: Line, model: int, sort_key: bytes, shared: bytes = b"") -> None:
        if line.url not in self.job.endpoints:
            self.job.endpoints.append(line.url)
        self._requests[model].append((sort_key, shared, line))
        self._count(len(line.body) + len(line.custom_id or ""))

    def keep_request(self, line: Line, model: int) -> None:
        """Store the request behind the next `add_record`, so that its answer can be reused."""
        self._kept.append((line, model))
        self._bytes += len(line.body)

    def add_failure(self, line: Line, problem: Problem) -> None:
        self.job.settled.count_failure(problem.code)
        self.add_record(line, failure(self.job.token, line, problem))

    def add_record(self, line: Line, record: Recorded) -> None:
        """Add a line that needs no run. The caller counts it in `job.settled`."""
        self._settled.append(record)
        self._line_list.append((*line[:3], None))
        self._count(len(record.text))

    def finish(self, digest: str) -> Job:
        self._flush()
        self.rows.flush()
        if repeats := self._repeats.repeated():
            self._store.put(self.job.repeats_key, repeats)
            self.job.note_checksum(self.job.repeats_key, checksum(repeats))
        self.job.digest = digest
        self.job.choose_format()
        if self.job.options.expires_in is not None:
            self.job.expires_at = time.time() + self.job.options.expires_in
        return self.job

    def _count(self, size: int) -> None:
        self._lines += 1
        self._bytes += size
        if self._lines >= SECTION_LINES or self._bytes >= SECTION_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._lines:
            return
        job = self.job
        job.total += self._lines
        # By default shards are small enough that a modest job spreads over several workers.
        size = job.options.shard_size or min(max(math.ceil(job.total / 16), 32), 1000)
        objects = []
        for model, requests in sorted(self._requests.items()):
            requests.sort(key=lambda request: request[0])
            self._repeats.add(shared for _, shared, _ in requests if shared)
            for lines in _cut(requests, size):
                objects.append((job.shard_key(len(job.shards)), pack_lines(lines)))
                self._line_list += [(*line[:3], len(job.shards)) for line in lines]
                job.shards.append(Shard(model, len(lines)))
        section = len(job.sections)
        job.sections.append(Section(len(objects), len(self._settled)))
        if self._settled:
            objects.append((job.settled_key(section), pack_records(self._settled)))
        if self._kept:
            objects.append((job.kept_key(section), shard_files.pack_kept(self._kept)))
        objects.append((job.line_list_key(section), orjson.dumps(self._line_list)))
        for key, data in objects:
            job.note_checksum(key, checksum(data))
        catalog.mark_active(self._store, catalog.Listing.of(job))  # or `tick` would sweep it
        self._store.map(lambda pair: self._store.put(*pair), objects)
        self._requests.clear()
        self._settled.clear()
        self._kept.clear()
        self._line_list.clear()
        self._lines = self._bytes = 0


def _cut(requests: list[tuple[bytes, bytes, Line]], size: int) -> list[list[Line]]:
    """Identical requests count as one and share a shard, so that only one worker runs them."""
    shards: list[list[Line]] = [[]]
    weight = distinct = 0
    groups: dict[bytes | int, list[Line]] = {}
    for _, shared, line in requests:
        groups.setdefault(shared or line.number, []).append(line)
    for group in groups.values():
        for line in group:
            is_first = line is group[0]
            if (is_first and distinct >= size) or weight >= SHARD_BYTES:
                shards.append([])
                weight = distinct = 0
            shards[-1].append(line)
            weight += len(line.body)
            distinct += is_first
    return shards
