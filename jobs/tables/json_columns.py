"""Rows from JSON or CSV as Arrow columns. A column has a type only if that changes no value."""

from types import NoneType
from typing import Any

import pyarrow as pa

from batchmill.jobs.inputs.cells import as_text

_MAX_DEPTH = 16
_MAX_FIELDS = 256  # an object with more keys is a mapping, which a struct would hold badly
_SCALARS = {str: pa.string(), bool: pa.bool_()}


class _Mixed(Exception):
    """No Arrow type holds all the values."""


def column_of(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, _type_of(values, 0))
    except _Mixed:
        return text_column(values)


def text_column(values: list[Any]) -> pa.Array:
    return pa.array(map(as_text, values), pa.string())


def _type_of(values: list[Any], depth: int) -> pa.DataType:
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return pa.null()
    if kinds <= {int, float}:
        return _number_type([value for value in values if type(value) is int], float in kinds)
    if len(kinds) > 1 or depth > _MAX_DEPTH:
        raise _Mixed
    if (kind := kinds.pop()) in _SCALARS:
        return _SCALARS[kind]
    items = [item for value in values if value for item in value]
    if kind is list:
        return pa.list_(_type_of(items, depth + 1))
    if not 0 < len(keys := dict.fromkeys(items)) <= _MAX_FIELDS:
        raise _Mixed
    objects = list(filter(None, values))
    return pa.struct({key: _type_of([it.get(key) for it in objects], depth + 1) for key in keys})


def _number_type(integers: list[int], has_floats: bool) -> pa.DataType:
    low, high = min(integers, default=0), max(integers, default=0)
    if has_floats and max(-low, high) <= 2**53:
        return pa.float64()
    if not has_floats and high < 2**63:
        return pa.int64()
    if not has_floats and low >= 0:
        return pa.uint64()
    raise _Mixed
