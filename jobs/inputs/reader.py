"""An input, which is one file or many, as the lines of a job."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from batchmill.jobs.inputs.items import InputError, Item
from batchmill.jobs.inputs.layouts import json_items
from batchmill.jobs.inputs.streams import Readable, peek, utf8_chunks
from batchmill.jobs.requests import BadLine, GoodLine, InvalidRequest, Source
from batchmill.jobs.requests.errors import printable
from batchmill.jobs.requests.lines import LineChecker, as_custom_id

if TYPE_CHECKING:
    from batchmill.jobs.inputs.templates import RowTemplate

_STARTS_AS_JSON = re.compile(rb'\s*(?:\[\s*)?(?:\{\s*["}]|\]\s*$)')


class InputFile(NamedTuple):
    name: str
    open: Callable[[], Readable]


@dataclass(frozen=True, slots=True)
class InputOptions:
    model: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    id_column: str | None = None


def is_input_name(name: str) -> bool:
    """Whether a file in a folder or under a prefix is data, and not a marker that a tool left."""
    base = name.rpartition("/")[2]
    return bool(base) and not base.startswith((".", "_")) and not base.endswith("$folder$")


def read_lines(files: Sequence[InputFile], options: InputOptions) -> Iterator[GoodLine | BadLine]:
    """One line for each item of each file, in order. Raises InputError, perhaps part way."""
    checker = LineChecker(options.model, options.defaults)
    template = _template_for(options)
    ordinal = 0
    for file in files:
        name = printable(file.name)
        try:
            with closing(file.open()) as stream:
                items, are_lines = _items(stream, name, template)
                keeps_numbers = are_lines and len(files) == 1
                for row, value, error in items:
                    ordinal += 1
                    line = row if keeps_numbers else ordinal
                    source = None if keeps_numbers else Source(file=name, row=row)
                    if error:
                        yield BadLine.because(error, line, source, _readable_id(value, line))
                    else:
                        yield checker.check(value, line, source)
        except InputError as error:
            raise InputError(f"Cannot read {name}: {error}") from None


def _template_for(options: InputOptions) -> "RowTemplate | None":
    if options.template is None:
        if options.id_column is not None:
            raise InputError("--id-column needs --template; a request's id is its 'custom_id'.")
        return None
    from batchmill.jobs.inputs.templates import RowTemplate  # jinja2 is slow to import

    return RowTemplate(options.template, options.id_column, options.defaults.get("messages"))


def _items(
    stream: Readable, name: str, template: "RowTemplate | None"
) -> tuple[Iterator[Item], bool]:
    head, chunks = peek(utf8_chunks(stream), 4096)
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    is_json = suffix in ("json", "jsonl", "ndjson") or _STARTS_AS_JSON.match(head)
    if template is None:
        if suffix in ("csv", "tsv") and not is_json:
            raise InputError("a table needs --template, such as 'Summarize: {{ text }}'.")
        return json_items(chunks)
    if is_json:
        return map(template.apply, json_items(chunks)[0]), False
    from batchmill.jobs.inputs.tables import table_items

    return map(template.apply, table_items(chunks, template.columns, suffix == "tsv")), False


def _readable_id(value: Any, line: int) -> str | None:
    if not isinstance(value, dict):
        return None
    try:
        custom_id = as_custom_id(value.get("custom_id"), line)
    except InvalidRequest:
        return None
    return custom_id if printable(custom_id) == custom_id else None
