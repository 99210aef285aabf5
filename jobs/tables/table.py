"""Joins a job's records to its input's rows, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from batchmill.jobs.errors import Damaged, JobNotFound
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import Record
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store
from batchmill.jobs.tables.answers import CUT_SHORT, MISFIT, AnswerColumns, Row
from batchmill.jobs.tables.input_rows import ROWS_AT_ONCE, InputRows

Records = Callable[[], Iterable[tuple[Record, bytes]]]  # each with its text, in input order

_BATCH_BYTES = 4 << 20  # of the records' text
_PLACE = pa.schema({"line": pa.int64(), "custom_id": pa.string()})


class Batch(NamedTuple):
    rows: list[Row]
    inputs: list[pa.ChunkedArray]  # in the order of `ResultTable.inputs`
    answers: list[pa.Array]  # in the order of `ResultTable.answers`


class ResultTable:
    def __init__(
        self,
        store: Store,
        job_id: str,
        records: Records,
        *,
        partial: bool,
        row_per_choice: bool = False,
    ) -> None:
        """Damage to the stored rows raises Damaged, or with `partial` is among the `warnings`."""
        self.job_id = job_id
        self.warnings: list[str] = []  # complete once the batches have been read
        self._records = records
        job = self._load(store)
        self._rows = job and InputRows(store, job, skip_damaged=partial)
        self.inputs: pa.Schema = self._rows.schema if self._rows else pa.schema([])
        self.warnings += self._rows.damage[:3] if self._rows else []
        options = job.options if job else JobOptions()
        self._columns = AnswerColumns(options, (pair[0] for pair in records()), row_per_choice)
        self.answers = self._in_order(self._columns.own, self._columns.properties)
        # Without its input's cells, a row needs something else to be known by.
        is_known = self._rows and self._rows.is_whole and self.inputs.names
        self._place = [] if is_known else list(_PLACE)

    @property
    def schema(self) -> pa.Schema:
        fields = [*self.inputs, *self._place, *self.answers]
        place = free_names([field.name for field in self._place], self.inputs.names)
        names = [*self.inputs.names, *place]
        names += self.answer_names(names)
        return pa.schema(map(pa.Field.with_name, fields, names), self.inputs.metadata)

    @property
    def is_own(self) -> list[bool]:
        """For each of the `answers`, whether it is our column and not a property of the schema."""
        columns = self._columns
        return self._in_order([True] * len(columns.own), [False] * len(columns.properties))

    def answer_names(self, taken: Sequence[str]) -> list[str]:
        """Ours are named first, so a property called `error` never passes for the line's."""
        own = free_names([field.name for field in self._columns.own], taken)
        others = free_names([field.name for field in self._columns.properties], [*taken, *own])
        return self._in_order(own, others)

    def tables(self) -> Iterator[pa.Table]:
        schema = self.schema
        for rows, inputs, answers in self.batches():
            records: list[Any] = [row.record for row in rows]
            place = [pa.array([it[each.name] for it in records], each.type) for each in self._place]
            yield pa.Table.from_arrays([*inputs, *place, *answers], schema=schema)

    def batches(self) -> Iterator[Batch]:
        columns, incomplete = self._columns, 0
        for rows in self._grouped():
            incomplete += sum(row.cells.get("error_code") in (CUT_SHORT, MISFIT) for row in rows)
            own = [_array([row.cells for row in rows], each) for each in columns.own]
            typed = [_array([row.properties for row in rows], each) for each in columns.properties]
            lines = [row.record["line"] for row in rows]
            inputs = self._rows.columns(lines) if self._rows and self.inputs.names else []
            yield Batch(rows, inputs, self._in_order(own, typed))
        if incomplete:
            self.warnings.append(
                f"{incomplete:,} of the table's rows have an answer that is cut short or does not "
                "fit its columns. Their `error` says why, and holds the answer."
            )

    def _grouped(self) -> Iterator[list[Row]]:
        rows: list[Row] = []
        size, limit = 0, self._rows.rows_at_once if self._rows else ROWS_AT_ONCE
        for record, text in self._records():
            rows += self._columns.rows(record)
            size += len(text)
            if len(rows) >= limit or size >= _BATCH_BYTES:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _load(self, store: Store) -> Job | None:
        """An ended job's answers can be read without its job.json."""
        try:
            return catalog.load(store, self.job_id)
        except (Damaged, JobNotFound):
            self.warnings.append("The job's job.json is lost, so the table has only its answers.")
            return None

    @staticmethod
    def _in_order(own: list[Any], properties: list[Any]) -> list[Any]:
        return [*own[:-2], *properties, *own[-2:]]  # `error_code` and `error` come last


def free_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """The names, with a number after any that is taken. DuckDB and Spark ignore case."""
    used, free = {name.casefold() for name in taken}, []
    for name in names:
        choices = (f"{name}_{n}" if n > 1 else name for n in count(1))
        free.append(next(each for each in choices if each.casefold() not in used))
        used.add(free[-1].casefold())
    return free


def _array(rows: list[dict[str, Any]], field: pa.Field) -> pa.Array:
    name = field.name
    return pa.array([row.get(name) for row in rows], field.type)
