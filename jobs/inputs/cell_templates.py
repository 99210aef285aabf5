"""A text with a row's cells in it, written in Jinja. Cells are never evaluated."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import orjson
from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.jobs.inputs.items import InputError
from batchmill.jobs.requests.errors import InvalidRequest, printable

_WHOLE_ROW = "row"
_EXPRESSION = re.compile(r"(\{\{[^{}]*\}\})")
_RAW_TAG = re.compile(r"\{%-?\s*raw\b")


class _Null:
    """A null cell. Filters, `~` and `join` would write None as "None", and a loop would fail."""

    def __str__(self) -> str:
        return ""

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getitem__(self, _: object) -> Self:  # Jinja looks up attributes this way too
        return self

    def __call__(self, *_: object) -> Self:  # as in `text.strip()`
        return self

    def __eq__(self, other: object) -> bool:
        return other is None or other is self

    def __lt__(self, _: object) -> bool:  # as in SQL, a null is neither smaller nor larger
        return False

    __le__ = __gt__ = __ge__ = __lt__

    def __hash__(self) -> int:
        return hash(None)


_NULL = _Null()


def _with_nulls(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _with_nulls(each) for key, each in cell.items()}
    if isinstance(cell, list):
        return list(map(_with_nulls, cell))
    return _NULL if cell is None else cell


def _as_json_null(value: object) -> None:
    if value is not _NULL:
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def _as_text(cell: Any) -> Any:
    if isinstance(cell, str | Undefined):
        return cell
    return "" if cell is None or cell is _NULL else orjson.dumps(cell, _as_json_null).decode()


_JINJA = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, finalize=_as_text, keep_trailing_newline=True
)
_JINJA.globals.clear()  # a column may well be called `range`
_JINJA.tests["none"] = _NULL.__eq__
_JINJA.policies["json.dumps_kwargs"] = {"sort_keys": True, "default": _as_json_null}


class CellTemplate:
    def __init__(self, text: str, flag: str) -> None:
        """`flag` is the option that gave the text. Raises InputError."""
        if printable(text) != text:
            raise InputError(f"{flag} is not UTF-8 text.")
        try:
            tree = _JINJA.parse(text)
            names = meta.find_undeclared_variables(tree)
            self._template = _JINJA.from_string(tree)
        except TemplateSyntaxError as error:
            raise InputError(
                f"{flag} is not a valid template: {error.message}. "
                'Write a column as {{ name }}, or as {{ row["any name"] }}.'
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{flag} is nested too deeply.") from None

        def is_row(node: nodes.Node) -> bool:
            return isinstance(node, nodes.Name) and node.name == _WHOLE_ROW

        subscripts = [
            node.arg.value
            for node in tree.find_all(nodes.Getitem)
            if is_row(node.node)
            if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
        ]
        attributes = [
            node.attr
            for node in tree.find_all(nodes.Getattr)
            if is_row(node.node) and not hasattr(dict, node.attr)
        ]
        other_uses = sum(map(is_row, tree.find_all(nodes.Name))) - len(subscripts)
        self._flag = flag
        self.is_constant = not names
        self.columns = names - {_WHOLE_ROW} | {*subscripts}
        self.reads_whole_row = other_uses > 0  # so it may read more than `columns`
        self._named = None if other_uses > len(attributes) else self.columns.union(attributes)

    def columns_read(self, row: Mapping[str, Any]) -> set[str]:
        return self.columns.union(row) if self._named is None else self._named

    def render(self, cells: Mapping[str, Any]) -> str:
        try:
            row = {
                name: _with_nulls(cell)
                for name, cell in cells.items()
                if self.reads_whole_row or name in self.columns or name == _WHOLE_ROW
            }
            return self._template.render({_WHOLE_ROW: row, **row})
        except UndefinedError as error:
            reason = f"The row lacks a cell that {self._flag} uses: {str(error)[:200]}."
        except Exception as error:  # a template is a program, and can fail in any way
            reason = f"{self._flag} fails on this row: {str(error)[:200]}."
        raise InvalidRequest(reason)


class MessageText:
    """Text whose braces may mean nothing to Jinja, as in an example of JSON.

    It is a template if it is a valid one and names only columns. Otherwise each `{{ … }}` that
    names only columns is filled in, and the rest stays as it is written.
    """

    def __init__(self, text: str) -> None:
        self._whole = _template_if_any(text)
        self._pieces = [
            (piece, _template_if_any(piece) if index % 2 else None)
            for index, piece in enumerate(_EXPRESSION.split(text))
        ]
        templates = list(filter(None, [self._whole, *(each for _, each in self._pieces)]))
        self.is_constant = not templates
        self.columns = set[str]().union(*(template.columns for template in templates))

    def parts(self, is_column: Callable[[str], bool]) -> list[str | CellTemplate]:
        if self._whole and all(map(is_column, self._whole.columns)):
            return [self._whole]
        return [
            template if template and all(map(is_column, template.columns)) else piece
            for piece, template in self._pieces
        ]


def _template_if_any(text: str) -> CellTemplate | None:
    with suppress(InputError):
        template = CellTemplate(text, "--set messages")
        return template if not template.is_constant or _RAW_TAG.search(text) else None
    return None
