"""A data set's rows, read through a task's templates."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from batchmill.jobs.errors import InputRefused, StoreError, StoreUnavailable
from batchmill.jobs.evaluation.suites.tasks import Mistake
from batchmill.jobs.inputs import InputError, InputFile
from batchmill.jobs.inputs.decoding import utf8_chunks
from batchmill.jobs.inputs.detection import read_items
from batchmill.jobs.inputs.items import Item
from batchmill.jobs.inputs.tables import columns_named
from batchmill.jobs.inputs.templates import RowTemplate
from batchmill.jobs.requests.errors import shown
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.streams import Hashed

Opener = Callable[[str], Sequence[InputFile]]


class Row(NamedTuple):
    place: str  # for messages
    cells: dict[str, Any]

    def content(self) -> str:
        return digest(sorted(filter(None, map(_as_text, self.cells.values()))))


class Templates:
    """A task's templates by key, compiled."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._compiled: dict[str, RowTemplate] = {}
        for key, text in texts.items():
            try:
                if "{{" in text or "{%" in text:
                    self._compiled[key] = RowTemplate(text, None, None)
            except InputError as error:
                raise Mistake(key, str(error).replace("--template", "it")) from None
        if "prompt" not in self._compiled:
            raise Mistake("prompt", "it uses no column; write one as {{ name }}")
        self.columns = sorted({name for each in self._compiled.values() for name in each.columns})
        self.reads_whole_row = any(each.reads_whole_row for each in self._compiled.values())

    def key_using(self, column: str) -> str:
        return next(key for key, compiled in self._compiled.items() if column in compiled.columns)

    def fill(self, row: Row) -> dict[str, str]:
        filled = dict(self._texts)
        for key, template in self._compiled.items():
            _, request, error = template.apply(Item(0, row.cells))
            if error:
                reason = error.message.replace("--template", "the template")
                raise Mistake(key, reason[:1].lower() + reason[1:])
            filled[key] = request["messages"][-1]["content"]
        return filled

    def empty_in_prompt(self, row: Row) -> list[str]:
        """The columns that the prompt names, and whose cells are blank or null."""
        found = (columns_named(name, row.cells) for name in self._compiled["prompt"].columns)
        columns = sorted({column for columns in found for column in columns})
        return [column for column in columns if not _as_text(row.cells[column]).strip()]

    def content_of(self, row: Row) -> str:
        """A digest of the cells that the templates read, which no wording around them changes."""
        used = [column for name in self.columns for column in columns_named(name, row.cells)]
        return digest([_as_text(row.cells[column]) for column in used or sorted(row.cells)])


@dataclass
class DataSet:
    key: str  # of the task, for messages
    address: str
    opener: Opener
    sha256: Any = field(default_factory=hashlib.sha256)  # of the bytes that have been read

    def rows(self, templates: Templates) -> Iterator[Row]:
        try:
            for file in self.opener(self.address):
                with closing(Hashed(file.open(), self.sha256.update)) as stream:
                    items, _ = read_items(utf8_chunks(stream), file.name, templates.columns)
                    yield from self._checked(items, file)
        except StoreUnavailable:
            raise
        except InputError as error:
            reason = str(error)
            lacking = [name for name in templates.columns if f"no column {shown(name)}" in reason]
            key = templates.key_using(lacking[0]) if lacking else self.key
            raise Mistake(key, f"cannot use {self.address}: {reason}") from None
        except (InputRefused, StoreError) as error:
            raise Mistake(self.key, str(error).replace("The input", "the data set")) from None

    def _checked(self, items: Iterable[Item], file: InputFile) -> Iterator[Row]:
        for number, cells, error in items:
            place = f"{file.name}, row {number}"
            if error or not isinstance(cells, dict):
                reason = error.message if error else f"it is {shown(cells)}, and not an object"
                raise Mistake(self.key, f"{place}: {reason}")
            yield Row(place, cells)


def _as_text(cell: Any) -> str:
    """A cell as text, so that a number in JSON equals that number in CSV."""
    if isinstance(cell, str):
        return cell
    return "" if cell is None else orjson.dumps(cell, option=orjson.OPT_SORT_KEYS).decode()
