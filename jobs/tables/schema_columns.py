"""The Arrow type for each property of a JSON schema. What no one type holds stays JSON text."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from batchmill.jobs.inputs.cells import as_text
from batchmill.jobs.requests.fields import as_integer

_MAX_DEPTH = 24
_MAX_NODES = 10_000  # references can make a small schema unfold into a huge one
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}


class Typed(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any]  # raises ValueError

    def cell(self, value: Any) -> Any:
        """A JSON value as pyarrow takes it. Raises ValueError if it does not fit."""
        return None if value is None else self.convert(value)


def property_types(schema: dict[str, Any]) -> dict[str, Typed]:
    """Empty unless the schema is that of an object with properties."""
    walk = _Walk(schema)
    branches = walk.branches(schema, ())
    if not all(isinstance(node.get("properties"), dict) for node, _ in branches):
        return {}
    found: dict[str, list[Typed]] = {}
    for node, path in branches:
        for name, each in node["properties"].items():
            found.setdefault(name, []).append(walk.typed(each, path))
    return {name: _common(types) for name, types in found.items()}


_Path = tuple[int, ...]  # the ids of the schemas that enclose one


class _Walk:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._nodes = 0

    def typed(self, node: Any, path: _Path) -> Typed:
        return _common([self._single(*branch) for branch in self.branches(node, path)])

    def branches(self, node: Any, path: _Path) -> list[tuple[dict[str, Any], _Path]]:
        """The alternatives that are not null, with references followed. `{}` allows anything."""
        self._nodes += 1
        is_endless = id(node) in path or len(path) > _MAX_DEPTH or self._nodes > _MAX_NODES
        if not isinstance(node, dict) or is_endless:
            return [({}, path)]
        path = (*path, id(node))
        parts = [part for name in ("allOf", "anyOf", "oneOf") for part in _listed(node, name)]
        is_object = "properties" in node or node.get("type") == "object"
        if (parts and is_object) or len(_listed(node, "allOf")) > 1:
            found = [each for part in parts for each, _ in self.branches(part, path)]
            return [(_merged([node, *found]), path)]
        match node:
            case {"$ref": str(reference)}:
                choices = [self._target(reference)]
            case {"type": list(kinds)}:
                return [(node | {"type": kind}, path) for kind in kinds if kind != "null"]
            case {"type": "null"}:
                return []
            case {"type": _} | {"properties": _}:
                return [(node, path)]
            case _ if parts:
                choices = parts
            case {"enum": list()} | {"const": _}:
                values = [
                    it for it in _listed(node, "enum") or [node.get("const")] if it is not None
                ]
                return [({"type": _JSON_TYPES.get(type(value))}, path) for value in values]
            case _:
                return [({}, path)]
        return [branch for choice in choices for branch in self.branches(choice, path)]

    def _target(self, reference: str) -> Any:
        node: Any = self._root
        start, *steps = reference.split("/")
        for step in steps:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node if start == "#" else None

    def _single(self, node: dict[str, Any], path: _Path) -> Typed:
        match node:
            case {"type": "string", "format": "date"}:
                return _DATE
            case {"type": "string", "format": "date-time"}:
                return _INSTANT
            case {"type": str(kind)} if kind in _SCALARS:
                return _SCALARS[kind]
            case {"type": "array"}:
                items = [*_listed(node, "prefixItems"), *filter(None, [node.get("items")])]
                return _list_of(_common([self.typed(each, path) for each in items]))
            case {"properties": dict(fields)} if fields:
                if node.get("additionalProperties") or node.get("patternProperties"):
                    return _TEXT
                return _struct_of({name: self.typed(each, path) for name, each in fields.items()})
            case {"type": "object", "additionalProperties": dict(values)} if values:
                return _map_of(self.typed(values, path))
        return _TEXT


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    """A malformed schema fails its lines, and the job still has a table."""
    return found if isinstance(found := node.get(keyword), list) else []


def _merged(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """One schema with the properties of several that describe the same object."""
    properties: dict[str, Any] = {}
    for node in nodes:
        if isinstance(listed := node.get("properties"), dict):
            for name, each in listed.items():
                properties.setdefault(name, {"anyOf": []})["anyOf"].append(each)
    is_open = any(it.get("additionalProperties") or it.get("patternProperties") for it in nodes)
    return {"properties": properties, "additionalProperties": is_open}


def _common(choices: list[Typed]) -> Typed:
    types = {choice.type for choice in choices}
    if types == {pa.int64(), pa.float64()}:
        return _SCALARS["number"]
    return choices[0] if len(types) == 1 and _TEXT not in choices else _TEXT


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError("it has another type")
    return value


def _integer(value: Any) -> int:
    number: int = _checked(as_integer(value), int)
    if number >= 2**63:
        raise ValueError("it has more than 64 bits")
    return number


def _instant(value: Any) -> datetime:
    moment = datetime.fromisoformat(_checked(value, str).upper())
    if moment.tzinfo is None:
        raise ValueError("it has no time zone")
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("it is out of range") from None


def _list_of(item: Typed) -> Typed:
    return Typed(pa.list_(item.type), lambda value: list(map(item.cell, _checked(value, list))))


def _map_of(item: Typed) -> Typed:
    def convert(value: Any) -> list[tuple[str, Any]]:
        return [(key, item.cell(each)) for key, each in _checked(value, dict).items()]

    return Typed(pa.map_(pa.string(), item.type), convert)


def _struct_of(fields: dict[str, Typed]) -> Typed:
    def convert(value: Any) -> dict[str, Any]:
        if _checked(value, dict).keys() - fields:
            raise ValueError("it has a key that the schema lacks")
        return {name: field.cell(value.get(name)) for name, field in fields.items()}

    return Typed(pa.struct({name: field.type for name, field in fields.items()}), convert)


_TEXT = Typed(pa.string(), as_text)
_DATE = Typed(pa.date32(), lambda value: date.fromisoformat(_checked(value, str)))
_INSTANT = Typed(pa.timestamp("us", "UTC"), _instant)
_SCALARS = {
    "string": Typed(pa.string(), lambda value: _checked(value, str)),
    "boolean": Typed(pa.bool_(), lambda value: _checked(value, bool)),
    "integer": Typed(pa.int64(), _integer),
    "number": Typed(pa.float64(), lambda value: float(_checked(value, int, float))),
}
