"""Telling JSON lines from an array and from pretty-printed objects, and reading the lines."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import count, islice, pairwise

from batchmill.jobs.inputs.documents import array_items, printed_items
from batchmill.jobs.inputs.items import MAX_LINE_BYTES, Item, parse_item, too_large
from batchmill.jobs.inputs.streams import Chunks, as_file, peek

_HEAD_BYTES = 1 << 20
_HEAD_LINES = 1000


def json_items(chunks: Chunks) -> tuple[Iterator[Item], bool]:
    """The items, and whether they are the file's lines. Any doubt goes to lines, where a broken
    item can harm no other."""
    head, chunks = peek(chunks, _HEAD_BYTES)
    if b"\n" not in head.rstrip() and re.search(rb"[\[{}]\r\s*[{\"]", head):
        head = head.replace(b"\r", b"\n")
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    lines = list(islice(filter(bytes.strip, head.split(b"\n")), _HEAD_LINES))
    if _is_array(lines):
        return array_items(chunks), False
    if _is_printed(lines):
        indented = not lines[0][:1].isspace() and lines[1][:1].isspace()
        return printed_items(chunks, indented), False
    return _line_items(chunks), True


def _is_array(lines: list[bytes]) -> bool:
    if not lines or not lines[0].lstrip().startswith(b"["):
        return False
    if not any(b"{" in line for line in lines):
        return b"".join(b"".join(lines).split()) == b"[]"
    return len(lines) == 1 or not (_is_json(lines[0]) or _has_request_line(lines))


def _is_printed(lines: list[bytes]) -> bool:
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


def _line_items(chunks: Chunks) -> Iterator[Item]:
    file = as_file(chunks)
    for row in count(1):
        text = file.readline(MAX_LINE_BYTES + 2)
        if not text:
            return
        if len(text) > MAX_LINE_BYTES and len(text.rstrip(b"\r\n")) > MAX_LINE_BYTES:
            is_blank = text.isspace()
            while text and not text.endswith(b"\n"):
                text = file.readline(MAX_LINE_BYTES)
                is_blank = is_blank and not text.strip()
            if not is_blank:
                yield too_large(row)
        elif text := text.removeprefix(codecs.BOM_UTF8).rstrip():
            yield parse_item(row, text)
