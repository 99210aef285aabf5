"""`--template`: a table's row becomes a request for a chat, an embedding or a reranker's score."""

from collections.abc import Callable, Mapping
from typing import Any

from batchmill.jobs.cell_counts import CellCounts
from batchmill.jobs.inputs.cell_templates import CellTemplate, MessageText
from batchmill.jobs.inputs.items import MAX_LINE_BYTES, InputError, Item, too_large
from batchmill.jobs.inputs.tables import columns_named
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import INVALID_REQUEST, InvalidRequest, shown


class RowTemplate:
    def __init__(
        self,
        text: str,
        id_column: str | None,
        opening: Any,
        *,
        embeds: bool = False,
        query: Any = None,
        counts: CellCounts | None = None,
    ) -> None:
        """`opening` is the messages that come before each row's, if any. With a `query`, the row
        is a document to score. `counts` takes the cells that the rows lack."""
        self._content = CellTemplate(text, "--template")
        if self._content.is_constant:
            raise InputError("--template uses no column; write one as {{ name }}.")
        if not isinstance(query, str | None):
            raise InputError("--set query should be text, such as '{{ question }}'.")
        self._query = None if query is None else CellTemplate(query, "--set query")
        self._id_column, self._embeds = id_column, embeds
        self._counts = CellCounts() if counts is None else counts

        if opening is not None and not isinstance(opening, list):
            raise InputError("--set messages should be a JSON list of messages.")
        self._opening: list[Any] = opening or []
        self._texts: dict[str, MessageText] = {}  # those of the opening that may name columns
        for message in self._opening:
            _with_texts(message, self._note_text)
        # These may be no columns at all, so the header need not have them.
        self._optional = set[str]().union(*(text.columns for text in self._texts.values()))
        self._seen: set[str] = set()  # those of them that a row has had

        strict = list(filter(None, [self._content, self._query]))
        columns = set[str]().union(*(template.columns for template in strict))
        self.columns = sorted(columns | ({self._id_column or ""} - {""}))
        self.fills_messages = bool(self._texts)
        self.reads_whole_row = self.fills_messages or any(it.reads_whole_row for it in strict)

    def apply(self, item: Item) -> Item:
        """The row's request, as a bare body."""
        if not isinstance(item.value, dict):
            reason = f"A row should be a JSON object, not {shown(item.value)}."
            return Item(item.row, None, item.error or Problem(INVALID_REQUEST, reason))
        cells, aliases = dict(item.value), {}
        for name in (*self.columns, *self._optional):
            if name not in cells and len(found := columns_named(name, item.value)) == 1:
                cells[name], aliases[name] = cells[found[0]], found[0]
        self._seen |= self._optional.intersection(cells)

        request: dict[str, Any] = {}
        read: set[str] = set()
        size = 0

        def render(part: str | CellTemplate) -> str:
            nonlocal size
            if isinstance(part, str):
                return part
            read.update(part.columns_read(item.value))
            size += len(text := part.render(cells))
            return text

        try:
            if self._id_column:
                request["custom_id"] = self._id_of(cells)
            if item.error:
                return Item(item.row, request, item.error)
            fields = self._fields(render)
        except InvalidRequest as error:
            has_id = bool(request) or not self._id_column
            return Item(item.row, request if has_id else None, item.error or error.problem)
        if size > MAX_LINE_BYTES:
            return too_large(item.row)._replace(value=request)
        empty = {aliases.get(name, name) for name in read if _is_empty(cells.get(name))}
        if empty or len(self._seen) < len(self._optional):
            self._counts.add(sorted(empty), sorted(self._optional - self._seen))
        return Item(item.row, request | fields)

    def _fields(self, render: Callable[[str | CellTemplate], str]) -> dict[str, Any]:
        content = render(self._content)
        if self._embeds:
            return {"input": content}
        if self._query:
            return {"url": "/v1/score", "text_1": render(self._query), "text_2": content}

        def filled(text: str) -> str:
            if text not in self._texts:
                return text
            return "".join(map(render, self._texts[text].parts(self._seen.__contains__)))

        opening = (
            [_with_texts(it, filled) for it in self._opening] if self._texts else self._opening
        )
        return {"messages": [*opening, {"role": "user", "content": content}]}

    def _note_text(self, text: str) -> str:
        if "{" in text and not (template := MessageText(text)).is_constant:
            self._texts[text] = template
        return text

    def _id_of(self, cells: Mapping[str, Any]) -> Any:
        cell = cells.get(self._id_column or "")
        if _is_empty(cell):
            raise InvalidRequest(f"The row has no id in {shown(self._id_column)}.", "custom_id")
        return cell.strip() if isinstance(cell, str) else cell


def _with_texts(message: Any, change: Callable[[str], str]) -> Any:
    """The message, with `change` applied to its content or to each of its text parts."""
    match message:
        case {"content": str(text)}:
            return message | {"content": change(text)}
        case {"content": list(parts)}:
            return message | {"content": [_with_texts(part, change) for part in parts]}
        case {"text": str(text)}:
            return message | {"text": change(text)}
    return message


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
