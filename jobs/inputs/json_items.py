"""Splits JSON into items: lines, an array's elements, or pretty-printed objects."""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import count

from batchmill.jobs.inputs.items import MAX_LINE_BYTES, InputError, Item, parse_item, too_large
from batchmill.jobs.streams import Chunks, as_file

Parse = Callable[[int, bytes], Item]

# Each pattern skips what cannot end an item. Whole strings are skipped in the same stride.
_IN_STRING = rb'(?:[^"\\\n]++|\\[^\n])*+'
_SKIP_STRING = re.compile(_IN_STRING)
_SKIP_NESTED = re.compile(rb'(?:[^"\[\]{}]++|"%s")*+' % _IN_STRING)
_SKIP_SCALAR = re.compile(rb'(?:[^"\[\]{},]++|"%s")*+' % _IN_STRING)
_SKIP_GAP = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf)*+")


class _Scanner:
    """Finds where values end, by their brackets alone, holding one value at most."""

    def __init__(self, chunks: Chunks, margin_starts_item: bool) -> None:
        self._chunks = filter(None, chunks)
        self._margin_starts_item = margin_starts_item
        self._buffer = b""
        self._at = 0
        self._start = 0  # of the present value, or of what is kept of it
        self._dropped = False

    def next_mark(self) -> bytes:
        """The next byte that is neither space nor comma, left unread. Empty at the end."""
        while True:
            self._skip(_SKIP_GAP)
            self._start = self._at
            if len(self._buffer) - self._at >= 3 or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def step(self) -> None:
        self._at += 1

    def item(self, row: int, parse: Parse) -> Item:
        """Read the value that starts here."""
        self._dropped = False
        depth = 0
        while mark := self._find(_SKIP_NESTED if depth else _SKIP_SCALAR):
            if mark == b'"':
                self._pass_string(row)
            elif mark in b"[{":
                if self._at > self._start and self._opens_next_item(depth, mark):
                    break
                depth += 1
                self._at += 1
            elif depth == 0:
                self._at += self._at == self._start  # a stray bracket is an item of its own
                break
            else:
                depth -= 1
                self._at += 1
                if depth == 0:
                    break
        if depth and not self._margin_starts_item:
            raise _unbalanced(row)
        if self._dropped or self._at - self._start > MAX_LINE_BYTES:
            return too_large(row)
        return parse(row, self._buffer[self._start : self._at])

    def _opens_next_item(self, depth: int, mark: bytes) -> bool:
        at_margin = mark == b"{" and self._buffer[self._at - 1] == ord("\n")
        return depth == 0 or (at_margin and self._margin_starts_item)

    def _pass_string(self, row: int) -> None:
        self._at += 1
        while (mark := self._find(_SKIP_STRING)) == b"\\":
            if self._at + 1 < len(self._buffer) or not self._refill():
                break
        if mark != b'"' and not self._margin_starts_item:
            raise _unbalanced(row)
        self._at += bool(mark)

    def _skip(self, pattern: re.Pattern[bytes]) -> None:
        match = pattern.match(self._buffer, self._at)
        assert match is not None  # every pattern matches the empty string
        self._at = match.end()

    def _find(self, pattern: re.Pattern[bytes]) -> bytes:
        while True:
            self._skip(pattern)
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def _refill(self) -> bool:
        chunk = next(self._chunks, None)
        if chunk is None:
            return False
        if self._at - self._start > MAX_LINE_BYTES:
            self._start, self._dropped = self._at - 1, True
        self._buffer = self._buffer[self._start :] + chunk
        self._at, self._start = self._at - self._start, 0
        return True


def _unbalanced(row: int) -> InputError:
    reason = f"a quote or bracket in item {row} is never closed, so the rest cannot be read."
    return InputError(reason)


def line_items(chunks: Chunks, parse: Parse = parse_item) -> Iterator[Item]:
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
            yield parse(row, text)


def array_items(chunks: Chunks, parse: Parse = parse_item) -> Iterator[Item]:
    scanner = _Scanner(chunks, margin_starts_item=False)
    scanner.next_mark()
    scanner.step()
    for row in count(1):
        mark = scanner.next_mark()
        if not mark:
            raise InputError(f"its JSON array is cut short after item {row - 1}.")
        if mark == b"]":
            scanner.step()
            if scanner.next_mark():
                raise InputError(f"more text follows its JSON array, which has {row - 1} items.")
            return
        yield scanner.item(row, parse)


def pretty_items(chunks: Chunks, indented: bool, parse: Parse = parse_item) -> Iterator[Item]:
    """In an `indented` file a brace in column 0 starts an item, even after a broken one."""
    scanner = _Scanner(chunks, margin_starts_item=indented)
    for row in count(1):
        if not scanner.next_mark():
            return
        yield scanner.item(row, parse)
