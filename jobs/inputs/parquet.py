"""A Parquet file's rows, a few at a time however large its row groups are."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.inputs.cells import readable_cells
from batchmill.jobs.inputs.items import (
    MAX_LINE_BYTES,
    NEEDS_TEMPLATE,
    ArrowRow,
    Cells,
    InputError,
    Item,
    too_large,
)
from batchmill.jobs.inputs.pandas_index import range_index
from batchmill.jobs.inputs.partitions import Partition
from batchmill.jobs.inputs.tables import check_columns, columns_named, distinct_names
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import INVALID_REQUEST, shown
from batchmill.jobs.streams import Chunks

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 16  # for each column; without one, pyarrow reads a whole row group at once
_MAX_CATEGORIES = 4096
_ENVELOPE = ("custom_id", "method", "url", "body")
_JSON_AS_TEXT = frozenset({"body", "messages", "tools", "response_format"})
_NOT_UTF8 = object()


def parquet_items(
    chunks: Chunks,
    wanted: Sequence[str] | None,
    whole_rows: bool,
    partitions: Sequence[Partition],
    in_place: IO[bytes] | None = None,
) -> Iterator[Item]:
    """Rows with the `wanted` cells, or all if `whole_rows`. With none wanted, they are requests."""
    with tempfile.TemporaryFile() as copy:  # a Parquet file is read from its end
        try:
            copy.writelines(() if in_place else chunks)
            copy.flush()
        except OSError as error:
            reason = f"its copy in {tempfile.gettempdir()} failed: {error.strerror or error}."
            raise InputError(f"{reason} TMPDIR can name another folder.") from None
        try:
            yield from _items(in_place or copy, wanted, whole_rows, partitions)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise InputError(f"it is damaged, cut short, or not Parquet ({reason}).") from None


def _items(
    copy: IO[bytes], wanted: Sequence[str] | None, whole_rows: bool, partitions: Sequence[Partition]
) -> Iterator[Item]:
    file = pq.ParquetFile(
        copy,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Spark's 9999-12-31 would overflow nanoseconds
        page_checksum_verification=True,
    )
    if not file.metadata.num_rows:  # Spark writes such files, with any schema
        next(_batches(file), None)
        return
    row_index = range_index(file.schema_arrow, file.metadata.num_rows)
    own = file.schema_arrow.names + ([row_index.column] if row_index else [])
    partitions = [each for each in partitions if each.column not in own]
    names = distinct_names([*own, *(each.column for each in partitions)])
    if wanted is None:
        used = _request_columns(names)
    else:
        check_columns(wanted, [*own, *names[len(own) :]])
        used = names if whole_rows else [columns_named(name, names)[0] for name in wanted]
    done = 0
    for batch in _batches(file):
        batch = row_index.added_to(batch, done) if row_index else batch
        batch = _completed(batch, partitions, names)
        columns = {
            name: readable_cells(batch[name], _NOT_UTF8, null_fields=wanted is not None)
            for name in used
        }
        for index in range(batch.num_rows):
            cells = Cells({name: column[index] for name, column in columns.items()})
            cells.original = ArrowRow(batch, index)
            item = _checked(done := done + 1, cells)
            yield item if wanted is not None or item.error else _as_request(item)


def _batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """pyarrow stops in silence at some damaged pages, so the rows are counted."""
    left = file.metadata.num_rows
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        for batch in file.iter_batches(min(max(rows, 1), _BATCH_ROWS), [index], use_threads=False):
            if (left := left - batch.num_rows) >= 0:
                yield batch
    if left:
        raise InputError("it is damaged: it does not hold as many rows as its footer says.")


def _completed(
    batch: pa.RecordBatch, partitions: Sequence[Partition], names: list[str]
) -> pa.RecordBatch:
    for at, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type) and not field.type.ordered:
            array = batch.column(at)
            if len(array.dictionary) > _MAX_CATEGORIES:  # or each batch would store them all
                used = array.dictionary_decode().dictionary_encode().cast(field.type)
                batch = batch.set_column(at, field, used)
    for column, text, kind in partitions:
        value = pa.scalar(text, pa.string()).cast(kind)
        batch = batch.append_column(column, pa.repeat(value, batch.num_rows))
    return batch if batch.schema.names == names else batch.rename_columns(names)


def _checked(row: int, cells: Cells) -> Item:
    error = None
    for name, cell in cells.items():
        if cell is _NOT_UTF8:
            cells[name] = None
            error = Problem(INVALID_REQUEST, f"The text in {shown(name)} is not UTF-8.")
    return Item(row, cells, error)


def _request_columns(names: list[str]) -> list[str]:
    """The columns that make a request. Data sets have others too, which only pass through."""
    schemas = [each.schema for each in ENDPOINTS.values() if each.schema.input_field in names]
    if "body" in names:
        return [name for name in names if name in _ENVELOPE]
    if not schemas:
        raise InputError(f"{NEEDS_TEMPLATE} Its columns are {', '.join(map(shown, names[:20]))}.")
    if schemas[0].input_field in ("messages", "prompt"):
        return [name for name in names if name == "custom_id" or name in schemas[0].honoured()]
    return names  # many tables have a column called `input`, and their others give them away


def _as_request(item: Item) -> Item:
    cells = item.value
    for name in _JSON_AS_TEXT.intersection(cells):
        if isinstance(cells[name], str):
            with suppress(orjson.JSONDecodeError):
                cells[name] = orjson.loads(cells[name])
    with suppress(orjson.JSONEncodeError):  # the line's own check names that fault
        if len(orjson.dumps(cells)) > MAX_LINE_BYTES:
            return too_large(item.row)._replace(value=cells)
    return item
