"""The columns that a Hive-partitioned folder keeps in its paths: `year=2024/part-0.parquet`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import Literal, NamedTuple
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

ArrowType = Literal["int64", "date32", "string"]


class Partition(NamedTuple):
    column: str
    text: str | None
    type: ArrowType


def partitions_of(paths: Iterable[str]) -> dict[str, list[Partition]]:
    """Each path's partitions. A column is typed only if that changes none of its values."""
    found = {path: _pairs(path) for path in paths}
    texts = defaultdict(set)
    for pairs in found.values():
        for column, text in pairs.items():
            texts[column].add(text)
    types = {
        column: _type_of([it for it in each if it is not None]) for column, each in texts.items()
    }
    return {
        path: [Partition(column, text, types[column]) for column, text in pairs.items()]
        for path, pairs in found.items()
    }


def _pairs(path: str) -> dict[str, str | None]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(column): None if text == _NULL else unquote(text)
        for column, equals, text in folders
        if column and equals
    }


def _type_of(texts: list[str]) -> ArrowType:
    if texts and all(map(_INTEGER.fullmatch, texts)):
        return "int64"
    return "date32" if texts and all(map(_is_date, texts)) else "string"


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
