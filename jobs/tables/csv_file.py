"""A job's table as CSV, safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Generator, Iterable
from typing import Any

import pyarrow as pa

from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.inputs.cells import as_text, readable_cells
from batchmill.jobs.tables.answers import Row
from batchmill.jobs.tables.table import ResultTable, free_names

# These come first in every file, under these names.
COLUMNS = (
    "line",
    "custom_id",
    "answer",
    "finish_reason",
    "error_code",
    "error",
    "prompt_tokens",
    "completion_tokens",
    "other_answers",
    "source_file",
    "source_row",
)

# What a spreadsheet may take for a formula: these signs, in full width too, after any blanks.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?")


def csv_blocks(table: ResultTable) -> Generator[bytes, None, None]:
    pairs = enumerate(zip(table.answers, table.is_own, strict=True))
    added = [at for at, (field, is_own) in pairs if not (is_own and field.name in COLUMNS)]
    names = [*COLUMNS, *_input_names(table.inputs.names)]
    names += free_names([table.answers[at].name for at in added], names)
    # Without the byte-order mark, Excel reads a local code page.
    yield codecs.BOM_UTF8 + _encoded([names], csv.QUOTE_MINIMAL)
    for rows, inputs, answers in table.batches():
        columns = [_cells_in(column.chunks) for column in inputs]
        columns += [_cells_in([answers[at]]) for at in added]
        lines = zip(map(_first_cells, rows), *columns, strict=True)
        yield _encoded(([*first, *rest] for first, *rest in lines), csv.QUOTE_NONNUMERIC)


def _input_names(names: list[str]) -> list[str]:
    clashing = [name for name in names if name.casefold() in COLUMNS]
    renamed = iter(free_names([f"input_{name}" for name in clashing], names))
    return [next(renamed) if name in clashing else name for name in names]


def _first_cells(row: Row) -> list[Any]:
    record = row.record
    cells = {"line": record["line"], "custom_id": record["custom_id"], **row.cells}
    if source := record.get("source"):
        cells |= {"source_file": source["file"], "source_row": source["row"]}
    if row.choice and record["response"]:
        cells |= {"answer": row.choice.text, "finish_reason": row.choice.finish_reason}
        cells["other_answers"] = as_text(cells.get("other_answers"))
        if not cells.get("choice"):  # a line's tokens count once
            body = record["response"]["body"]
            usage = endpoint_of(body["id"]).count(body)
            cells["prompt_tokens"] = usage.prompt_tokens
            cells["completion_tokens"] = usage.completion_tokens
    return [cells.get(name) for name in COLUMNS]


def _cells_in(arrays: list[pa.Array]) -> list[Any]:
    cells = (cell for array in arrays for cell in readable_cells(array, "\ufffd"))
    return [cell if type(cell) in (int, float) else as_text(cell) for cell in cells]


def _encoded(rows: Iterable[Iterable[Any]], quoting: Any) -> bytes:
    writer = csv.writer(text := io.StringIO(newline=""), quoting=quoting)
    writer.writerows(map(_guarded, row) for row in rows)
    return text.getvalue().encode()


def _guarded(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    is_formula = _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return ("'" if is_formula else "") + cell.replace("\0", "\ufffd")
