"""A job's records as one table, safe to open in a spreadsheet."""

import csv
import heapq
import io
import re
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, TextIO

import orjson

from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.records import Record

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


def write_csv(results: Iterable[bytes], failures: Iterable[bytes], out: TextIO) -> None:
    """One row for each line of output.jsonl and errors.jsonl, in input order. Open `out` as UTF-8
    with `newline=""`."""
    out.write(header(COLUMNS))
    files = (map(orjson.loads, filter(bytes.strip, lines)) for lines in (results, failures))
    for record in heapq.merge(*files, key=itemgetter("line")):
        out.write(csv_text([map(_cells(record).get, COLUMNS)]))


def header(names: Iterable[str]) -> str:
    """Without the byte-order mark, Excel reads a local code page."""
    csv.writer(text := io.StringIO(newline="")).writerow(map(_as_text, names))
    return "\ufeff" + text.getvalue()


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    writer = csv.writer(text := io.StringIO(newline=""), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def place_cells(record: Record) -> dict[str, Any]:
    cells = {"line": record["line"], "custom_id": record["custom_id"]}
    if source := record.get("source"):
        cells |= {"source_file": source["file"], "source_row": source["row"]}
    return cells


def usage_cells(record: Record) -> dict[str, Any]:
    assert record["response"]
    body = record["response"]["body"]
    usage = endpoint_of(body["id"]).count(body)
    return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}


def _cells(record: Any) -> dict[str, Any]:
    cells = place_cells(record)
    if error := record["error"]:
        return cells | {"error_code": error["code"], "error": error["message"]}
    body = record["response"]["body"]
    first, *others = endpoint_of(body["id"]).answer_parts(body)
    return (
        cells
        | usage_cells(record)
        | {
            "answer": answer_text(first),
            "finish_reason": first.label,
            "other_answers": orjson.dumps(list(map(answer_text, others))).decode()
            if others
            else None,
        }
    )


def answer_text(part: TextPart) -> str:
    calls = orjson.dumps(part.tool_calls).decode() if part.tool_calls else None
    return "\n".join(filter(None, [part.text, calls]))


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    is_formula = _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return ("'" if is_formula else "") + cell.replace("\0", "\ufffd")
