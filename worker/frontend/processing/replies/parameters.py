"""The types of a function's parameters, for the syntaxes that write strings without quotes."""

import json
from typing import Any

_NOTES = frozenset({"title", "description", "default", "examples", "$comment", "deprecated"})
_NOTES |= {"$schema", "$defs", "definitions"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
_MOST_SCHEMAS = 256  # references may form a loop


def has_only(schema: Any, kind: str, *keywords: str) -> bool:
    """Whether the schema is of this type, and demands nothing but by these keywords."""
    is_typed = isinstance(schema, dict) and schema.get("type") == kind
    return is_typed and schema.keys() <= _NOTES.union(("type", *keywords))


def string_choices(schema: Any) -> list[str]:
    """The values of a plain enumeration of strings. Any other schema has none."""
    choices = schema.get("enum") if has_only(schema, "string", "enum") else None
    is_plain = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    return choices if choices and is_plain else []


def plain_strings(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema's branches that are any string or a choice of strings, as in `str | None`."""
    found = []
    for branch in _branches(_referred(schema, root)):
        branch = _referred(branch, root)
        if has_only(branch, "string") or string_choices(branch):
            found.append(branch)
    return found


def _branches(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    if schema.keys() - _NOTES == {"anyOf"}:
        return _listed(schema, "anyOf")
    if "string" in _listed(schema, "type") and schema.keys() - _NOTES == {"type"}:
        return [{"type": "string"}]
    if "string" in _listed(schema, "type") and schema.keys() - _NOTES == {"type", "enum"}:
        choices = [each for each in _listed(schema, "enum") if isinstance(each, str)]
        return [{"type": "string", "enum": choices}]
    return [schema]


def _referred(schema: Any, root: dict[str, Any]) -> Any:
    is_reference = isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"}
    return _target(schema["$ref"], root) if is_reference else schema


def _target(reference: Any, root: dict[str, Any]) -> Any:
    target: Any = root if isinstance(reference, str) else None
    for step in str(reference).split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def parameter_value(written: str, key: str, parameters: dict[str, Any]) -> Any:
    """What an unquoted value stands for: `7` is a string if the schema wants one."""
    properties = parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    strings = plain_strings(schema, parameters)
    if has_only(schema, "string") or any(written in string_choices(each) for each in strings):
        return written
    try:
        value = json.loads(_PYTHON_WORDS.get(written.strip(), written))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return written
    types, own = _types(schema, parameters), _TYPE_NAMES[type(value)]
    fits = own in types or (own in ("integer", "number") and bool(types & {"integer", "number"}))
    return written if "string" in types and not fits else value


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    types: set[str] = set()
    waiting = [schema]
    for _ in range(_MOST_SCHEMAS):
        if not waiting:
            break
        if not isinstance(each := waiting.pop(), dict):
            continue
        named = each.get("type", [])
        types.update(map(str, named if isinstance(named, list) else [named]))
        values = [*_listed(each, "enum"), *([each["const"]] if "const" in each else [])]
        types.update(_TYPE_NAMES[type(value)] for value in values)
        waiting += [*_listed(each, "anyOf"), *_listed(each, "oneOf"), *_listed(each, "allOf")]
        if "$ref" in each:
            waiting.append(_target(each["$ref"], root))
    return types


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
