"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, zip_longest
from typing import Any, NamedTuple

from batchmill.jobs.inputs.decoding import peek
from batchmill.jobs.inputs.items import MAX_LINE_BYTES, Cells, InputError, Item, Unparsed, too_large
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import INVALID_REQUEST, printable, shown, suggestion
from batchmill.jobs.streams import Chunks, as_file

_HEAD_BYTES = 1 << 18
_TITLE_ROWS = 30  # how far down the header is looked for
_MAX_ROW_LINES = 20_000


class _Header(NamedTuple):
    row: int
    names: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter


class _Rows:
    """A table's rows. One with an unclosed quote fails alone: the lines it took are read again."""

    def __init__(self, chunks: Chunks, delimiter: str, padded: bool = False) -> None:
        self._text = io.TextIOWrapper(as_file(chunks), "utf-8", "surrogateescape")
        self._delimiter = delimiter
        self._padded = padded
        self._again: deque[str] = deque()
        self._taken: list[str] = []

    def __iter__(self) -> Iterator[Item]:
        for row in count(1):
            self._taken = []
            reader = csv.reader(
                self._lines(), delimiter=self._delimiter, skipinitialspace=self._padded, strict=True
            )
            try:
                cells = next(reader, None)
            except csv.Error:
                cells = None
            if cells is not None:
                yield Item(row, cells)
            elif not self._taken:
                return
            else:
                self._again.extendleft(reversed(self._taken[1:]))
                yield self._broken(row, self._taken[0])

    def _broken(self, row: int, line: str) -> Item:
        if len(line) > MAX_LINE_BYTES:
            return too_large(row)
        if self._delimiter == "\t":  # plain TSV has no quoting
            return Item(row, line.rstrip("\n").split("\t"))
        reason = 'A quoted cell is not closed properly; write a quote inside a cell as "".'
        return Item(row, line.rstrip("\n").split(self._delimiter), Problem(INVALID_REQUEST, reason))

    def _lines(self) -> Iterator[str]:
        size = 0
        while len(self._taken) < _MAX_ROW_LINES:
            line = self._again.popleft() if self._again else self._next_line()
            if not line:
                return
            self._taken.append(line)
            if (size := size + len(line)) > MAX_LINE_BYTES:
                return
            yield line

    def _next_line(self) -> str:
        line = rest = self._text.readline(MAX_LINE_BYTES + 1)
        while len(rest) > MAX_LINE_BYTES and not rest.endswith("\n"):
            rest = self._text.readline(MAX_LINE_BYTES + 1)
        return line


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff \t\xa0").casefold())


def columns_named(name: str, columns: Iterable[str]) -> list[str]:
    """The columns with that very name, or else those that differ only in case and spacing."""
    columns = list(columns)
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if _normalized(column) == _normalized(name)]


def check_columns(wanted: Sequence[str], names: Sequence[str]) -> None:
    """Raise InputError unless each of the `wanted` columns is exactly one of `names`."""
    for name in wanted:
        if not columns_named(name, names):
            listed, hint = ", ".join(map(shown, names[:20])), suggestion(name, names)
            raise InputError(f"it has no column {shown(name)}, only {listed}.{hint}")
    for name in wanted:
        if len(columns_named(name, names)) > 1:
            raise InputError(f"more than one column is called {shown(name)}; rename the others.")


def distinct_names(names: Sequence[str]) -> list[str]:
    """The names, with a number after each repeat."""
    taken, distinct = set(names), dict[str, None]()
    for name in names:
        if name in distinct:
            name = next(free for n in count(2) if (free := f"{name}_{n}") not in taken)
            taken.add(name)
        distinct[name] = None
    return list(distinct)


def table_items(chunks: Chunks, wanted: Sequence[str], delimiters: str) -> Iterator[Item]:
    """Rows as dicts of text, numbered as a spreadsheet would. The header is the first row that
    names all the `wanted` columns, which also settles which of the `delimiters` is in use."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    head, chunks = peek(chunks, _HEAD_BYTES)
    if not head.strip():
        return
    header = _find_header(head, wanted, delimiters)
    stored = distinct_names([name or f"column_{n}" for n, name in enumerate(header.names, 1)])
    is_plain = stored == header.names
    for item in islice(_Rows(chunks, header.delimiter, header.padded), header.row, None):
        cells = item.value
        if item.error:
            yield item._replace(value=Unparsed(_original(header, stored, cells or [])))
        elif not _is_empty(header, cells) and not _repeats(header, cells):
            item = _named(header, item)
            if not is_plain or len(cells) != len(stored):
                item = item._replace(value=Cells(item.value))
                item.value.original = _original(header, stored, cells)
            yield item


def _original(header: _Header, names: list[str], cells: list[str]) -> dict[str, Any]:
    """Every cell under a name of its own. Those beyond the header stay within the last."""
    last = len(names) - 1
    if "".join(cells[len(names) :]).strip():
        cells = [*cells[:last], header.delimiter.join(cells[last:])]
    row = dict(zip_longest(names, cells[: len(names)]))
    while last and not header.names[last] and not row[names[last]]:  # a spreadsheet's padding
        del row[names[last]]
        last -= 1
    return row


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"') for cell in cells]


def _is_empty(header: _Header, cells: list[str]) -> bool:
    """In a table of one column, writers put `""` for an empty cell, to tell it from no row."""
    return not "".join(cells).strip() and not (cells == [""] and len(header.names) == 1)


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Whether this is the header again, where two files were joined."""
    return len(cells) > 1 and header.names[0] in cells[0] and _names(cells) == header.names


def _named(header: _Header, item: Item) -> Item:
    cells, width = item.value, len(header.names)
    row = dict(zip(header.names, cells, strict=False))
    if printable(text := "".join(cells)) != text:
        reason = "The row is not UTF-8; save the file as UTF-8."
        return Item(item.row, row, Problem(INVALID_REQUEST, reason))
    if "".join(cells[width:]).strip():
        reason = (
            f"The row has {len(cells)} cells but the header has {width}; "
            f"put quotes around any cell that holds {header.delimiter!r}."
        )
        return Item(item.row, row, Problem(INVALID_REQUEST, reason))
    return Item(item.row, row)


def _find_header(head: bytes, wanted: Sequence[str], delimiters: str) -> _Header:
    if declared := re.match(rb'"?sep=([,;|\t])', head):  # Excel's hint
        delimiters = declared[1].decode()
    candidates = [
        _Header(item.row, _names(item.value), delimiter, _is_padded(item.value))
        for delimiter in delimiters
        for item in islice(_Rows(iter([head]), delimiter), bool(declared), _TITLE_ROWS)
        if not item.error and "".join(item.value).strip()
    ]
    if not candidates:
        raise InputError("it has no header row that names the columns.")

    def missing(header: _Header) -> list[str]:
        return [name for name in wanted if not columns_named(name, header.names)]

    header = min(candidates, key=lambda each: (len(missing(each)), each.row, -len(each.names)))
    if missing(header) and printable(text := "".join(header.names)) != text:
        raise InputError("its header is not UTF-8; save the file as UTF-8.")
    check_columns(wanted, header.names)
    return header


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
