"""Writes results.parquet or results.csv from the result files beside it, whole or not at all."""

import heapq
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchmill.jobs import logs
from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.records import Record, parse_record
from batchmill.jobs.results.table_files import JOB_KEY, TableFormat, table_name
from batchmill.jobs.state.job import ERRORS, OUTPUT
from batchmill.jobs.store import Store
from batchmill.jobs.store.folder import Draft
from batchmill.jobs.tables.csv_file import csv_blocks
from batchmill.jobs.tables.table import ResultTable

_ROW_GROUP_BYTES = 32 << 20


def write_table(
    store: Store,
    job_id: str,
    folder: Path,
    format: TableFormat,
    *,
    partial: bool = False,
    row_per_choice: bool = False,
) -> list[str]:
    """Returns warnings."""
    path = folder / table_name(format)
    try:
        table = _table_of(store, job_id, folder, partial, row_per_choice)
        with Draft(path) as draft:
            if format == "parquet":
                _write_parquet(table, draft)
            else:
                for text in csv_blocks(table):
                    draft.write(text)
            draft.overwrite()
    except (OSError, pa.ArrowException) as error:
        raise BatchmillError(f"Cannot write {path}: {error}.") from None
    return table.warnings


def read_table(
    store: Store, job_id: str, folder: Path, partial: bool, row_per_choice: bool
) -> pa.Table:
    """The whole table in memory. Warnings are logged."""
    table = _table_of(store, job_id, folder, partial, row_per_choice)
    whole = pa.Table.from_batches(
        [it for each in table.tables() for it in each.to_batches()], table.schema
    )
    for warning in table.warnings:
        logs.warning("table", warning, job=job_id)
    return whole


def _table_of(
    store: Store, job_id: str, folder: Path, partial: bool, row_per_choice: bool
) -> ResultTable:
    def read(name: str) -> Iterator[tuple[Record, bytes]]:
        with (folder / name).open("rb") as file:
            yield from ((parse_record(text), text) for text in file)

    def records() -> Iterator[tuple[Record, bytes]]:
        return heapq.merge(read(OUTPUT), read(ERRORS), key=lambda pair: pair[0]["line"])

    return ResultTable(store, job_id, records, partial=partial, row_per_choice=row_per_choice)


class _Sink(io.RawIOBase):
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._draft.write(data)
        return len(data)


def _write_parquet(table: ResultTable, draft: Draft) -> None:
    with pq.ParquetWriter(_Sink(draft), table.schema, compression="zstd") as writer:
        group = None
        for piece in table.tables():
            group = piece if group is None else pa.concat_tables([group, piece])
            if group.get_total_buffer_size() >= _ROW_GROUP_BYTES:
                writer.write_table(group)
                group = None
        if group is not None:
            writer.write_table(group)
        writer.add_key_value_metadata({JOB_KEY: table.job_id})
