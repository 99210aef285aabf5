"""`--template`: a table's row becomes a chat request. Cells are never evaluated."""

from collections.abc import Mapping
from typing import Any

import orjson
from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.jobs.inputs.items import MAX_LINE_BYTES, InputError, Item, too_large
from batchmill.jobs.inputs.tables import columns_named
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import INVALID_REQUEST, InvalidRequest, printable, shown

_WHOLE_ROW = "row"


def _as_text(cell: Any) -> Any:
    if isinstance(cell, str | Undefined):
        return cell
    return "" if cell is None else orjson.dumps(cell).decode()


class RowTemplate:
    def __init__(
        self, text: str, id_column: str | None, opening: Any, embeds: bool = False
    ) -> None:
        """`opening` is the messages that come before each row's, if any."""
        if printable(text) != text:
            raise InputError("--template is not UTF-8 text.")
        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, finalize=_as_text, keep_trailing_newline=True
        )
        environment.globals.clear()  # a column may well be called `range`
        try:
            tree = environment.parse(text)
            names = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise InputError(
                f"--template is not a valid template: {error.message}. "
                'Write a column as {{ name }}, or as {{ row["any name"] }}.'
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError("--template is nested too deeply.") from None
        if not names:
            raise InputError("--template uses no column; write one as {{ name }}.")
        if opening is not None and not isinstance(opening, list):
            raise InputError("--set messages should be a JSON list of messages.")

        subscripts = {
            node.arg.value
            for node in tree.find_all(nodes.Getitem)
            if isinstance(node.node, nodes.Name) and node.node.name == _WHOLE_ROW
            if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
        }
        self._opening = opening or []
        self._id_column = id_column
        self._embeds = embeds
        self.columns = sorted(names - {_WHOLE_ROW} | subscripts | ({id_column or ""} - {""}))

    def apply(self, item: Item) -> Item:
        """The row's request, as a bare body."""
        if not isinstance(item.value, dict):
            reason = f"A row should be a JSON object, not {shown(item.value)}."
            return Item(item.row, None, item.error or Problem(INVALID_REQUEST, reason))
        cells = dict(item.value)
        for name in self.columns:
            if name not in cells and len(found := columns_named(name, item.value)) == 1:
                cells[name] = cells[found[0]]

        request: dict[str, Any] = {}
        try:
            if self._id_column:
                request["custom_id"] = self._id_of(cells)
            if item.error:
                return Item(item.row, request, item.error)
            content = self._render(cells)
        except InvalidRequest as error:
            has_id = bool(request) or not self._id_column
            return Item(item.row, request if has_id else None, item.error or error.problem)
        if len(content) > MAX_LINE_BYTES:
            return too_large(item.row)._replace(value=request)
        if self._embeds:
            return Item(item.row, request | {"input": content})
        request["messages"] = [*self._opening, {"role": "user", "content": content}]
        return Item(item.row, request)

    def _id_of(self, cells: Mapping[str, Any]) -> Any:
        cell = cells.get(self._id_column or "")
        if (cell := cell.strip() if isinstance(cell, str) else cell) in (None, ""):
            raise InvalidRequest(f"The row has no id in {shown(self._id_column)}.", "custom_id")
        return cell

    def _render(self, cells: Mapping[str, Any]) -> str:
        try:
            return self._template.render({_WHOLE_ROW: cells, **cells})
        except UndefinedError as error:
            reason = f"The row lacks a cell that --template uses: {str(error)[:200]}."
        except Exception as error:  # a template is a program, and can fail in any way
            reason = f"--template fails on this row: {str(error)[:200]}."
        raise InvalidRequest(reason)
