"""The unit that every format is cut into, and how JSON text becomes one."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from batchmill.jobs.errors import InputRefused
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import INVALID_JSON, INVALID_REQUEST, TOO_LARGE, printable

MAX_LINE_BYTES = 8 << 20
MAX_NESTING = 100
NEEDS_TEMPLATE = "a table needs --template, such as 'Summarize: {{ text }}'."
_ODD_NUMBER = re.compile(rb"[0-9]{19}|NaN|Infinity")
_NOT_FINITE = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
_TOO_DEEP = Problem(
    INVALID_JSON, f"The JSON is nested more than {MAX_NESTING} levels deep; flatten it."
)


class InputError(InputRefused):
    """The input opens, but its content or the options for reading it are unusable."""


class Item(NamedTuple):
    """A line, an array's element or a table's row. With an `error`, `value` is whatever could
    still be read, for the sake of its id."""

    row: int
    value: Any
    error: Problem | None = None


class ArrowRow(NamedTuple):
    """A row of a Parquet file, with all its columns in their own types."""

    batch: Any  # a pyarrow.RecordBatch
    at: int


class Cells(dict[str, Any]):
    """A row as a template or a request reads it, where that is less than the job must store."""

    __slots__ = ("original",)
    original: ArrowRow | dict[str, Any]


class Unparsed(NamedTuple):
    """The value of a row whose cells cannot be told apart. The job stores a guess at them."""

    original: dict[str, Any]


def too_large(row: int) -> Item:
    reason = f"The line is over the limit of {MAX_LINE_BYTES >> 20} MiB; shorten or split it."
    return Item(row, None, Problem(TOO_LARGE, reason))


def parse_item(row: int, text: bytes) -> Item:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if text.startswith(codecs.BOM_UTF8):  # where files were joined
            return parse_item(row, text.lstrip(codecs.BOM_UTF8))
        return _diagnose(row, text, error)
    if text.count(b"{") + text.count(b"[") > MAX_NESTING and _is_too_deep(value):
        return Item(row, value, _TOO_DEEP)
    return Item(row, value)


def parse_row(row: int, text: bytes) -> Item:
    """As `parse_item`, but numbers that orjson would round or refuse read as they do in Parquet."""
    if _ODD_NUMBER.search(text):
        with suppress(ValueError, RecursionError):  # `parse_item` then names the fault
            value = json.loads(
                text.decode("utf-8-sig"), parse_int=_exact_integer, parse_constant=_NOT_FINITE.get
            )
            text = json.dumps(value, allow_nan=False).encode()
    return parse_item(row, text)


def _exact_integer(digits: str) -> int | str:
    return int(digits) if -(2**63) <= int(digits) < 2**64 else digits


def _levels(value: Any) -> Iterator[list[Any]]:
    """The value, then its children, then theirs. Keys count as children."""
    level = [value]
    while level:
        yield level
        parents, level = level, []
        for parent in parents:
            if isinstance(parent, dict):
                level += [*parent, *parent.values()]
            elif isinstance(parent, list):
                level += parent


def _is_too_deep(value: Any) -> bool:
    return any(
        depth == MAX_NESTING and any(isinstance(child, dict | list) for child in level)
        for depth, level in enumerate(_levels(value))
    )


def _has_lone_surrogate(value: Any) -> bool:
    children = (child for level in _levels(value) for child in level)
    return any(isinstance(child, str) and printable(child) != child for child in children)


def _diagnose(row: int, text: bytes, error: orjson.JSONDecodeError) -> Item:
    """Say why strict parsing failed. A lenient parser often still finds the line's id."""
    try:
        value = json.loads(text.decode(errors="surrogateescape"), strict=False)
    except RecursionError:
        return Item(row, None, _TOO_DEEP)
    except ValueError:
        value = None

    try:
        text.decode()
    except UnicodeDecodeError as fault:
        reason = f"Byte {fault.start + 1} of the line is not UTF-8; save the file as UTF-8."
        return Item(row, value, Problem(INVALID_JSON, reason))

    if isinstance(value, dict) and _has_lone_surrogate(value):
        fields = value | value["body"] if isinstance(value.get("body"), dict) else value
        found = (key for key in fields if key != "body" and _has_lone_surrogate([key, fields[key]]))
        param = next(found, "body")[:64]
        reason = (
            f"'{param}' holds half of a surrogate pair (\\ud800 to \\udfff), as when an emoji is "
            "cut in two; remove or complete it."
        )
        return Item(row, value, Problem(INVALID_REQUEST, reason, param))

    reason = (
        f"The line is not valid JSON: {error.msg} at character {error.pos + 1}. "
        "Write each request as one JSON object."
    )
    return Item(row, value, Problem(INVALID_JSON, reason))
