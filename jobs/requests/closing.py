"""Forbids the keys that a schema does not list: `--schema`, `disable_additional_properties`.

Several schemas may describe one object together, as under `allOf`. Closed one by one, each would
forbid the others' keys. So they stay open, and the schema that joins them lists all their keys.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from batchmill.jobs.requests.schemas import map_subschemas

Schema = dict[str, Any]

_KEY_LISTS = ("properties", "patternProperties")
_UNIONS = ("anyOf", "oneOf")
_DEPENDENT = ("dependentSchemas", "dependencies")
# These test a value, or add to what is said of it elsewhere. Closing them would alter their sense.
_CONDITIONS = frozenset({"if", "then", "else", "not", "contains", *_DEPENDENT})
_MAX_STEPS = 100_000  # the work can grow with the square of a schema's size


def closed(schema: Schema) -> Schema:
    """A copy in which no object that lists its keys has others, unless it declares that it may.

    Raises ValueError, with the rest of a sentence about the schema.
    """
    result: Schema = _Closer(schema).close(schema)
    return result


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0
        joints = filter(_joins_schemas, _walk(root))
        self._parts = {id(part) for joint in joints for part in self._group(joint)[1:]}

    def close(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        result = {
            keyword: value if keyword in _CONDITIONS else map_subschemas(keyword, value, self.close)
            for keyword, value in schema.items()
        }
        if id(schema) in self._parts or "additionalProperties" in schema:
            return result
        target = self._target(schema)
        is_joint = _joins_schemas(schema) or id(target) in self._parts
        group = self._group(schema) if is_joint else [schema]
        if not any(map(_lists_keys, group)) or any(map(self._allows_other_keys, group)):
            return result
        for keyword in _KEY_LISTS:
            own = result.get(keyword, {})
            names = [name for part in [*group[1:], schema] for name in _listed(part, keyword)]
            if names and isinstance(own, dict):
                result[keyword] = dict.fromkeys(names, True) | own
        return result | {"additionalProperties": False}

    def _allows_other_keys(self, schema: Schema) -> bool:
        is_unknown = "$ref" in schema and self._target(schema) is None
        others = (schema.get(name) for name in ("additionalProperties", "unevaluatedProperties"))
        return is_unknown or any(other not in (None, False) for other in others)

    def _group(self, schema: Schema) -> list[Schema]:
        """The schema, and then all the others that describe the same value."""
        group, seen = [schema], {id(schema)}
        for member in group:  # it grows meanwhile
            parts = [self._target(member), *_branches(member, "allOf", *_UNIONS)]
            parts += [member.get("then"), member.get("else")]
            parts += [part for name in _DEPENDENT for part in _as_dict(member.get(name)).values()]
            self._steps += len(parts) + sum(len(_listed(member, name)) for name in _KEY_LISTS)
            if self._steps > _MAX_STEPS:
                raise ValueError("joins too many schemas for its objects to be closed; flatten it")
            for part in parts:
                if isinstance(part, dict) and id(part) not in seen:
                    seen.add(id(part))
                    group.append(part)
        return group

    def _target(self, schema: Schema) -> Any:
        """What `$ref` points to. None if it is absent, or is no JSON pointer into the root."""
        reference, node = schema.get("$ref"), self._root
        if not isinstance(reference, str) or (steps := unquote(reference).split("/"))[0] != "#":
            return None
        try:
            for step in steps[1:]:
                key: Any = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return node


def _joins_schemas(schema: Schema) -> bool:
    """Whether an object's keys may come from more than one schema here."""
    sources = _lists_keys(schema) + ("$ref" in schema) + len(_branches(schema, "allOf"))
    return sources + sum(name in schema for name in (*_UNIONS, "if", *_DEPENDENT)) > 1


def _lists_keys(schema: Schema) -> bool:
    return not schema.keys().isdisjoint(_KEY_LISTS)


def _listed(schema: Schema, keyword: str) -> list[str]:
    """A key that is required is allowed too, even if nothing else is said of it."""
    required = _branches(schema, "required") if keyword == "properties" else []
    return [*_as_dict(schema.get(keyword)), *map(str, required)]


def _branches(schema: Schema, *keywords: str) -> list[Any]:
    lists = (schema.get(keyword) for keyword in keywords)
    return [branch for listed in lists if isinstance(listed, list) for branch in listed]


def _as_dict(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _walk(root: Schema) -> Iterator[Schema]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            yield schema
            for keyword, value in schema.items():
                map_subschemas(keyword, value, pending.append)
