"""pandas, Polars and Arrow tables as input. Each is written as Parquet, which keeps its types.

Neither pandas nor Polars is imported: the caller's own objects do the work.
"""

import io
import json
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchmill.jobs import streams
from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import JobOptions
from batchmill.jobs.requests.classes import with_schemas
from batchmill.jobs.submit.objects import TEXT_COLUMN, as_json, inline_file, is_line, with_prompts

_GROUP_ROWS = 8192
_KINDS = (bool | np.bool_, Number, str, bytes, datetime, date, time, timedelta)
_NO_ARROW_TYPE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def table_file(table: Any, options: JobOptions) -> tuple[InputFile, JobOptions]:
    """A table, or a single column. A column of prompts gets a template, and so keeps its index."""
    if _is_column(table) and not options.template:
        values = table.to_pylist() if _is_from(table, "pyarrow") else table
        if not _are_prompts(values, options):
            return inline_file(with_prompts(values, options)), options
        name = json.dumps(
            _as_reader(table.head(1) if _is_series(table) else table).schema.names[0],
            ensure_ascii=False,
        )
        options = options.model_copy(update={"template": f"{{{{ row[{name}] }}}}"})
    return InputFile("table.parquet", lambda: streams.as_file(_as_parquet(table))), options


def _are_prompts(values: Iterable[Any], options: JobOptions) -> bool:
    """Whether they are all text or null, and the first text is no request."""
    first = next((value for value in values if isinstance(value, str)), None)
    if first is None or is_line(first, options):
        return False
    return all(isinstance(value, str) or as_json(value) is None for value in values)


def _as_parquet(table: Any) -> streams.Chunks:
    written = io.BytesIO()
    try:
        reader = _as_reader(table)
        with pq.ParquetWriter(written, reader.schema) as writer:
            for batch in reader:
                for start in range(0, batch.num_rows, _GROUP_ROWS):
                    writer.write_batch(batch.slice(start, _GROUP_ROWS))
                    yield written.getvalue()
                    written.seek(0)
                    written.truncate()
    except _NO_ARROW_TYPE as error:
        raise InputRefused(f"Cannot read the {type(table).__name__}: {error}") from None
    yield written.getvalue()


def _is_from(value: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _is_series(table: Any) -> bool:
    return any(kind.__name__ == "Series" for kind in type(table).__mro__)


def _is_column(table: Any) -> bool:
    return _is_series(table) or isinstance(table, pa.Array | pa.ChunkedArray)


def _as_reader(table: Any) -> pa.RecordBatchReader:
    if isinstance(table, pa.Array | pa.ChunkedArray):
        table = pa.table({TEXT_COLUMN: table})
    elif _is_column(table):
        table = table.to_frame(TEXT_COLUMN if table.name in (None, "") else table.name)
    if _is_from(table, "pandas"):
        table = _from_pandas(table)
    elif _is_from(table, "polars"):
        table = table.lazy().collect()
        if objects := [name for name, kind in table.schema.items() if kind.is_object()]:
            raise TypeError(f"the column {objects[0]!r} holds Python objects; cast or drop it.")
        table = table.to_arrow()
    return pa.RecordBatchReader.from_stream(table)


def _from_pandas(frame: Any) -> pa.Table:
    """The index becomes columns unless it only counts the rows, and `to_pandas` restores it."""
    frame = frame.set_axis(_column_names(frame), axis="columns")
    for name in frame.columns:
        if not _fits_parquet(frame[name]):
            frame[name] = frame[name].astype(object).map(partial(_as_text, column=name))
    index = frame.index
    if not all(_fits_parquet(index.get_level_values(level)) for level in range(index.nlevels)):
        frame.index = index.to_flat_index().map(_as_text)
    is_counting = type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)
    return pa.Table.from_pandas(frame, preserve_index=not is_counting or index.name is not None)


def _column_names(frame: Any) -> list[str]:
    """Parquet's names are text, and differ. A repeated one gets a number, as in `read_csv`."""
    given = [
        "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        for label in frame.columns
    ]
    names: dict[str, None] = {}
    for first in given:
        name, number = first, 0
        while name in names or (number and name in given):
            number += 1
            name = f"{first}.{number}"
        names[name] = None
    return list(names)


def _fits_parquet(column: Any) -> bool:
    try:
        values = pa.array(column, from_pandas=True)
        pq.write_table(pa.table({"column": values[:1]}), io.BytesIO())
    except _NO_ARROW_TYPE:
        return False
    # Arrow would force mixed cells into the first one's type: a number among dates becomes a date.
    return column.dtype != object or len(set(map(_kind_of, column.dropna()))) <= 1


def _kind_of(cell: Any) -> tuple[object, bool]:
    kind = next((kind for kind in _KINDS if isinstance(cell, kind)), None)
    return kind, getattr(cell, "tzinfo", None) is not None


def _as_text(cell: Any, column: str = "") -> str | None:
    value = as_json(with_schemas(cell, column))
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # Arrow holds no half of a surrogate pair
