"""The input's rows, read back from the store under one schema."""

import gzip
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby

import orjson
import pyarrow as pa

from batchmill.jobs.errors import BatchmillError, Damaged
from batchmill.jobs.inputs.cells import cells_of
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.row_files import RowPart, parts_of, read_part
from batchmill.jobs.store import Store
from batchmill.jobs.tables.json_columns import column_of, text_column

ROWS_AT_ONCE, _BYTES_AT_ONCE = 2048, 8 << 20
MAX_COLUMNS = 4096  # of rows in JSON, where each row may bring keys of its own


class InputRows:
    """Reading them once for their schema also finds any damage before a file is written."""

    def __init__(self, store: Store, job: Job, skip_damaged: bool) -> None:
        self.damage: list[str] = []
        self.rows_at_once = ROWS_AT_ONCE
        self._store, self._job = store, job
        self._texts: set[str] = set()  # the columns whose parts have no type in common
        self._loaded: tuple[RowPart, pa.Table] | None = None
        schemas: dict[RowPart, pa.Schema] = {}
        distinct: dict[pa.Schema, pa.Schema] = {}
        for part in parts_of(job):
            try:
                table = self._read(part)
            except Damaged as damage:
                if not skip_damaged:
                    raise
                self.damage.append(str(damage))
                continue
            schemas[part] = distinct.setdefault(table.schema, table.schema)
            fitting = (
                _BYTES_AT_ONCE * (part.last - part.first + 1) // (table.get_total_buffer_size() + 1)
            )
            self.rows_at_once = min(self.rows_at_once, fitting + 1)
        self._parts = list(schemas)
        # Whether each line of the job has its row.
        self.is_whole = sum(part.last - part.first + 1 for part in schemas) == job.total
        fields = _common_fields(list(distinct), self.is_whole)
        for part, schema in schemas.items():
            if any(field.type != fields[field.name].type for field in schema):
                self._find_misfits(part, fields)
        self.schema = pa.schema(
            [it.with_type(pa.string()) if it.name in self._texts else it for it in fields.values()],
            _metadata(*distinct) if len(distinct) == 1 else None,
        )

    def columns(self, lines: Sequence[int]) -> list[pa.ChunkedArray]:
        """The cells of these lines, which are in order and may repeat. A missing row is null."""
        pieces = []
        for part, group in groupby(lines, self._part_of):
            numbers = list(group)
            if part is None:
                pieces.append(self._conformed(pa.table({}), len(numbers)))
            else:
                table = self._table(part)
                runs = [table.slice(first - part.first, size) for first, size in _runs(numbers)]
                pieces.append(pa.concat_tables(runs).combine_chunks())
        return list(pa.concat_tables(pieces).columns)

    def _part_of(self, line: int) -> RowPart | None:
        at = bisect_right(self._parts, line, key=lambda part: part.first) - 1
        return self._parts[at] if at >= 0 and line <= self._parts[at].last else None

    def _table(self, part: RowPart) -> pa.Table:
        if self._loaded is None or self._loaded[0] != part:
            self._loaded = part, self._conformed(self._read(part), part.last - part.first + 1)
        return self._loaded[1]

    def _read(self, part: RowPart) -> pa.Table:
        data = read_part(self._store, self._job, part)
        if part.encoding == "arrow":
            options = pa.ipc.IpcReadOptions(use_threads=False)
            return pa.ipc.open_stream(data, options=options).read_all()
        rows = list(map(orjson.loads, gzip.decompress(data).split(b"\n")))
        names = dict.fromkeys(chain.from_iterable(rows))
        if len(names) > MAX_COLUMNS:
            raise BatchmillError(
                f"The input's rows have more than {MAX_COLUMNS:,} different keys, which is too "
                "many for a table. The answers are in output.jsonl."
            )
        makers = {name: text_column if name in self._texts else column_of for name in names}
        return pa.table(
            {name: make([it.get(name) for it in rows]) for name, make in makers.items()}
        )

    def _find_misfits(self, part: RowPart, fields: dict[str, pa.Field]) -> None:
        table = self._read(part)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if not _fits(column, fields[name].type):
                self._texts.add(name)

    def _conformed(self, table: pa.Table, rows: int) -> pa.Table:
        found = dict(zip(table.column_names, table.columns, strict=True))

        def column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
            if (cells := found.get(field.name)) is None or cells.type == pa.null():
                return pa.nulls(rows, field.type)
            if cells.type == field.type:
                return cells
            if field.name in self._texts:
                return text_column([cell for chunk in cells.chunks for cell in cells_of(chunk)])
            return cells.cast(field.type)

        return pa.Table.from_arrays(list(map(column, self.schema)), schema=self.schema)


def _common_fields(schemas: list[pa.Schema], is_whole: bool) -> dict[str, pa.Field]:
    """Each column of any schema, widened to hold them all. Where no type does, it is text."""
    found: dict[str, list[pa.Field]] = {}
    for field in chain.from_iterable(schemas):
        found.setdefault(field.name, []).append(field)
    common = {}
    for name, fields in found.items():
        try:
            alone = [pa.schema([field]) for field in fields]
            field = pa.unify_schemas(alone, promote_options="permissive").field(0)
        except pa.ArrowException:
            field = fields[0].with_type(pa.string()).with_nullable(True)
        may_be_absent = len(fields) < len(schemas) or not is_whole
        common[name] = field.with_nullable(field.nullable or may_be_absent)
    return common


def _fits(column: pa.ChunkedArray, kind: pa.DataType) -> bool:
    """Arrow refuses most casts that change a value, but not these two."""
    if column.type in (kind, pa.null()):
        return True
    if kind == pa.string() or (pa.types.is_decimal(column.type) and pa.types.is_floating(kind)):
        return False
    try:
        column.cast(kind)
    except pa.ArrowException:
        return False
    return True


def _metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """What stays true with more columns. Spark's own schema, for one, would hide the new ones."""
    found = schema.metadata or {}
    kept = {b"geo": found[b"geo"]} if b"geo" in found else {}
    with suppress(KeyError, ValueError, TypeError):  # the names may have been numbers until now
        kept[b"pandas"] = json.dumps(json.loads(found[b"pandas"]) | {"column_indexes": []}).encode()
    return kept


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """The first number and the length of each run of consecutive ones."""
    for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = list(group)
        yield run[0][1], len(run)
