"""Guesses a file's layout from its name and its first bytes, unless `--input-format` states it."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import BinaryIO

from batchmill.jobs.inputs import decoding, json_items, tables
from batchmill.jobs.inputs.items import NEEDS_TEMPLATE, InputError, Item, parse_item, parse_row
from batchmill.jobs.inputs.partitions import Partition
from batchmill.jobs.options import InputFormat
from batchmill.jobs.streams import Chunks

_HEAD_BYTES = 1 << 20
_HEAD_LINES = 1000
_STARTS_AS_JSON = re.compile(rb'\s*(?:\[\s*)?(?:\{\s*["}]|\]\s*$)')
_STATED_DELIMITERS = {"csv": ",;|", "tsv": "\t"}


def read_items(
    chunks: Chunks,
    name: str,
    columns: Sequence[str] | None,
    stated: InputFormat | None = None,
    *,
    whole_rows: bool = True,
    partitions: Sequence[Partition] = (),
    in_place: BinaryIO | None = None,
) -> tuple[Iterator[Item], bool]:
    """A file's items, and whether they are its lines. A table must have the `columns` of the
    template that will read it; None means that there is no template. Unless `whole_rows`, an item
    may have only those."""
    head, chunks = decoding.peek(chunks, 4096)
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    is_parquet = head.startswith(decoding.PARQUET)
    if stated == "parquet" or (not stated and (is_parquet or suffix in ("parquet", "pq"))):
        from batchmill.jobs.inputs.parquet import parquet_items  # pyarrow is slow to import

        return parquet_items(chunks, columns, whole_rows, partitions, in_place), False
    if is_parquet:
        raise InputError("it is a Parquet file.")
    is_json = suffix in ("json", "jsonl", "ndjson") or _STARTS_AS_JSON.match(head)
    if stated:
        delimiters = _STATED_DELIMITERS.get(stated)
    elif is_json or (columns is None and suffix not in ("csv", "tsv")):
        delimiters = None
    else:
        delimiters = "\t,;|" if suffix == "tsv" else ",\t;|"
    if delimiters is None:
        return _json_items(chunks, stated, parse_item if columns is None else parse_row)
    if columns is None:
        raise InputError(NEEDS_TEMPLATE)
    return tables.table_items(chunks, columns, delimiters), False


def _json_items(
    chunks: Chunks, stated: InputFormat | None, parse: json_items.Parse
) -> tuple[Iterator[Item], bool]:
    """A file in doubt is read as JSON lines, where a broken item can harm no other."""
    head, chunks = decoding.peek(chunks, _HEAD_BYTES)
    if b"\n" not in head.rstrip() and re.search(rb"[\[{}]\r\s*[{\"]", head):
        head = head.replace(b"\r", b"\n")
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    lines = list(islice(filter(bytes.strip, head.split(b"\n")), _HEAD_LINES))
    opening = lines[0].lstrip()[:1] if lines else b""
    if stated is None:
        is_array, is_pretty = _is_array(lines), _is_pretty(lines)
    elif stated == "json":
        is_array, is_pretty = opening == b"[", opening == b"{"
        if lines and not (is_array or is_pretty):
            raise InputError("it starts with neither an array nor an object.")
    else:
        is_array = is_pretty = False
        may_be_cut = len(lines) == 1 and opening == b"{"  # a line can be longer than the head
        if lines and not (may_be_cut or _has_request_line(lines)):
            raise InputError("it does not have one JSON object on each line.")
    if is_array:
        return json_items.array_items(chunks, parse), False
    if is_pretty:
        indented = len(lines) > 1 and not lines[0][:1].isspace() and lines[1][:1].isspace()
        return json_items.pretty_items(chunks, indented, parse), False
    return json_items.line_items(chunks, parse), True


def _is_array(lines: list[bytes]) -> bool:
    if not lines or not lines[0].lstrip().startswith(b"["):
        return False
    if not any(b"{" in line for line in lines):
        return b"".join(b"".join(lines).split()) == b"[]"
    return len(lines) == 1 or not (_is_json(lines[0]) or _has_request_line(lines))


def _is_pretty(lines: list[bytes]) -> bool:
    if len(lines) < 2 or not lines[0].lstrip().startswith(b"{") or _is_json(lines[0]):
        return False
    text = b"\n".join(lines).decode(errors="replace").lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        opens_a_block = lines[0].strip() == b"{" and lines[1].lstrip().startswith(b'"')
        return opens_a_block and not _has_request_line(lines)
    # An object that ends on its first line is a broken line, unless commas join it to the others.
    return "\n" in text[:end] or all(line.rstrip().endswith(b",") for line in lines[:-1])


def _has_request_line(lines: list[bytes]) -> bool:
    """Whether some line is a whole object that nothing around it continues."""
    is_cut = len(lines) == _HEAD_LINES or sum(map(len, lines)) > _HEAD_BYTES // 2
    return any(
        line.lstrip().startswith(b"{")
        and not following.lstrip().startswith((b"]", b"}", b","))
        and _is_json(line)
        for line, following in pairwise([*lines, b"," if is_cut else b""])
    )


def _is_json(text: bytes) -> bool:
    item = parse_item(0, text)
    return item.error is None or item.value is not None
