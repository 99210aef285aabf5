"""Stores a table's rows with the job that is being staged."""

import gzip
import json
from typing import Any

import orjson

from batchmill.jobs.inputs.items import ArrowRow
from batchmill.jobs.requests.errors import printable
from batchmill.jobs.state import catalog, row_files
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.row_files import Encoding, RowPart
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import checksum

PART_BYTES = 4 << 20  # before compression
_PART_ROWS = 50_000


class RowWriter:
    """Takes rows in input order. Only the rows of a Parquet file need pyarrow."""

    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job
        self._first = self._last = self._bytes = 0
        self._texts: list[bytes] = []
        self._batches: list[Any] = []

    def add(self, line: int, row: ArrowRow | dict[str, Any]) -> None:
        if not isinstance(row, ArrowRow):
            self._make_room(line, continues=bool(self._texts))
            self._texts.append(text := _encoded(row))
            self._bytes += len(text)
        elif row.at == 0:
            is_alike = bool(self._batches) and self._batches[0].schema == row.batch.schema
            self._make_room(line, continues=is_alike)
            self._batches.append(row.batch)
            self._bytes += row.batch.get_total_buffer_size()
        self._last = line

    def flush(self) -> None:
        if self._texts:
            self._put("jsonl.gz", gzip.compress(b"\n".join(self._texts), 1, mtime=0))
        elif self._batches:
            self._put("arrow", _arrow_stream(self._batches, self._last - self._first + 1))
        self._texts, self._batches, self._bytes = [], [], 0

    def copy_from(self, old: Job) -> None:
        """Take over another job's rows with their checksums, so that damage still shows."""
        for part in row_files.parts_of(old):
            if found := self._store.get(old.work_key(part.name)):
                self._write(part, found.data)
            self._job.checksums[part.name] = old.checksums[part.name]

    def _make_room(self, line: int, continues: bool) -> None:
        is_full = self._bytes >= PART_BYTES or line - self._first >= _PART_ROWS
        if is_full or not continues or line != self._last + 1:
            self.flush()
            self._first = line

    def _put(self, encoding: Encoding, data: bytes) -> None:
        self._write(RowPart(self._first, self._last, encoding), data)

    def _write(self, part: RowPart, data: bytes) -> None:
        self._job.checksums[part.name] = checksum(data)
        catalog.mark_active(self._store, catalog.Listing.of(self._job))  # or `tick` would sweep it
        self._store.put(self._job.work_key(part.name), data)


def _encoded(row: dict[str, Any]) -> bytes:
    try:
        return bytes(memoryview(orjson.dumps(row)))  # a copy frees orjson's spare room
    except orjson.JSONEncodeError:
        return orjson.dumps({printable(name): _encodable(cell) for name, cell in row.items()})


def _encodable(cell: Any) -> Any:
    """A cell of a row that failed for its encoding or its depth is kept as escaped text."""
    try:
        return orjson.Fragment(orjson.dumps(cell))
    except orjson.JSONEncodeError:
        return printable(cell) if isinstance(cell, str) else json.dumps(cell)


def _arrow_stream(batches: list[Any], rows: int) -> bytes:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batches[0].schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches).slice(0, rows))
    data: bytes = sink.getvalue().to_pybytes()
    return data
