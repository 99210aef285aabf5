"""Arrow's typed values as the JSON values that templates, requests and CSV files take.

A null and a NaN become None. A value that JSON has no type for becomes text.
"""

import math
import re
from collections.abc import Callable
from datetime import timedelta
from itertools import islice
from typing import Any

import orjson
import pyarrow as pa

_TRAILING_ZEROS = re.compile(r"\.0+(?!\d)|(\.\d*[1-9])0+(?!\d)")
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


def cells_of(array: pa.Array, *, null_fields: bool = True) -> list[Any]:
    """Raises UnicodeDecodeError if a string is not UTF-8.

    A struct has every field in every row. Without `null_fields`, the null ones are left out.
    """
    kind = array.type

    def inner(values: pa.Array) -> list[Any]:
        return cells_of(values, null_fields=null_fields)

    if isinstance(kind, pa.UuidType):
        return _each(str, array)
    if isinstance(kind, pa.BaseExtensionType):
        return inner(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return inner(array.dictionary_decode())
    if isinstance(kind, pa.MapType):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        keys, items = map(inner, pairs.flatten().flatten())
        entries = _grouped(pairs, list(zip(map(as_text, keys), items, strict=True)))
        return [None if each is None else dict(each) for each in entries]
    if isinstance(kind, _LISTS):
        return _grouped(array, inner(array.flatten()))
    if isinstance(kind, pa.StructType):
        fields = dict(zip(kind.names, map(inner, array.flatten()), strict=True))
        return [
            {name: each[at] for name, each in fields.items() if null_fields or each[at] is not None}
            if is_valid
            else None
            for at, is_valid in enumerate(array.is_valid().to_pylist())
        ]
    return _scalars(array)


def readable_cells(array: pa.Array, unreadable: Any, *, null_fields: bool = True) -> list[Any]:
    """As `cells_of`, with `unreadable` for each cell that holds text that is not UTF-8."""
    try:
        return cells_of(array, null_fields=null_fields)
    except UnicodeDecodeError:
        if len(array) == 1:
            return [unreadable]
    singles = (array.slice(at, 1) for at in range(len(array)))
    return [readable_cells(each, unreadable, null_fields=null_fields)[0] for each in singles]


def as_text(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else orjson.dumps(cell).decode()


def _scalars(array: pa.Array) -> list[Any]:
    kind = array.type
    if pa.types.is_floating(kind):
        # By way of its shortest digits, a float32's 0.1 does not become 0.10000000149011612.
        return _each(_number, array if kind == pa.float64() else array.cast(pa.string()))
    if pa.types.is_decimal(kind):
        return _each("{:f}".format, array)
    if pa.types.is_duration(kind):
        ticks = _TICKS_PER_SECOND[kind.unit]
        return _each(lambda count: _duration(count, ticks), array.cast(pa.int64()))
    if pa.types.is_temporal(kind):
        return _each(lambda text: _TRAILING_ZEROS.sub(r"\1", text), array.cast(pa.string()))
    if kind in _BINARIES or pa.types.is_fixed_size_binary(kind):
        return _each(_bytes, array)
    values: list[Any] = array.to_pylist()
    return values


def _each(convert: Callable[[Any], Any], array: pa.Array) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _grouped(lists: pa.Array, items: list[Any]) -> list[Any]:
    rest = iter(items)
    return _each(lambda length: list(islice(rest, length)), lists.value_lengths())


def _number(value: float | str) -> float | str | None:
    number = float(value)
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


def _duration(count: int, ticks_per_second: int) -> str:
    seconds = abs(count) / ticks_per_second
    fits = seconds < timedelta.max.total_seconds()
    return "-" * (count < 0) + (str(timedelta(seconds=seconds)) if fits else f"{seconds:g} s")


def _bytes(value: bytes) -> str:
    """Hive and Impala write their strings as plain bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
