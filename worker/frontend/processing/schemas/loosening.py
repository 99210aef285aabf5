"""Rewrites the keywords that llguidance lacks: exactly where it can, and loosely elsewhere."""

import json
import math
from functools import lru_cache
from itertools import permutations
from typing import Any

from llguidance import LLMatcher

from batchmill.jobs.requests.schemas import map_subschemas
from batchmill.worker.engine.sampling.deep_stack import on_deep_stack
from batchmill.worker.frontend.processing.schemas import patterns
from batchmill.worker.frontend.processing.schemas.normalizing import DEFINITIONS
from batchmill.worker.frontend.processing.schemas.string_formats import (
    FORMAT_PATTERNS,
    FORMAT_UNIONS,
    KEY_PATTERNS,
)

_Node = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LIMITS = ("maxLength", "maxItems", "maxProperties")
_ENFORCED = frozenset(
    {"type", "enum", "const", "$ref", "allOf", "anyOf", "format", "pattern", "minLength"}
    | {"items", "prefixItems", "minItems", "properties", "patternProperties", "required"}
    | {"additionalProperties", "minProperties", "multipleOf", *_BOUNDS, *_LIMITS}
)
_IN_PLACE = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})
_LARGEST_BOUND = 2**63 - 1024  # llguidance takes a bound through a double into 64 bits
_MAX_ARRANGEMENTS = 400  # each is a branch that the parser follows from the array's start
_MAX_ARRANGED_LENGTH = 50_000


def loosened(schema: _Node) -> _Node:
    """A schema that llguidance takes, for a normalized and valid one. It may allow more."""
    return on_deep_stack(_Loosener(schema).run)


class _Loosener:
    def __init__(self, schema: _Node) -> None:
        self._root = schema
        self._names: dict[tuple[str, tuple[str, ...]], str] = {}
        self._targets: list[tuple[Any, tuple[str, ...]]] = []

    def run(self) -> _Node:
        root = self._visit(self._root)
        definitions = {str(n): self._visit(*target) for n, target in enumerate(self._targets)}
        return ({"enum": []} if root is False else root) | {"$defs": definitions}

    def _target(self, reference: str) -> Any:
        return self._root["$defs"][reference.removeprefix(DEFINITIONS)]

    def _visit(self, given: Any, tags: tuple[str, ...] = ()) -> Any:
        """`tags` are the discriminators of the unions of which `given` is a branch."""
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        node = dict(given)
        if _IN_PLACE.isdisjoint(node):
            if "unevaluatedProperties" in node:
                node.setdefault("additionalProperties", node["unevaluatedProperties"])
            if "unevaluatedItems" in node and "contains" not in node:
                node.setdefault("items", node["unevaluatedItems"])
        if "contains" in node:
            node["minItems"] = max(node.get("minItems", 0), node.get("minContains", 1))
        match node.get("discriminator"):
            case {"propertyName": str(tag)} | str(tag) if tag not in tags:
                tags = (*tags, tag)
        # A tag with a default is not `required`, yet without it no branch can be told apart.
        if missing := [tag for tag in tags if tag in node.get("properties", ())]:
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *missing]))
        if "oneOf" in node and "anyOf" in node:
            _also(node, {"anyOf": node["oneOf"]})
        elif "oneOf" in node:
            node["anyOf"] = node["oneOf"]
        self._bind_keys(node)
        if node.get("uniqueItems"):
            self._arrange(node)

        result: _Node = {}
        for keyword, value in node.items():
            if keyword in ("anyOf", "allOf"):
                result[keyword] = [self._visit(branch, tags) for branch in value]
            elif keyword == "$ref":
                result[keyword] = self._refer(value, tags)
            elif keyword in _ENFORCED and not (keyword in _LIMITS and value >= 2**31):
                result[keyword] = map_subschemas(keyword, value, self._visit)
        _loosen_string(result)
        _loosen_number(result)
        _loosen_object(result)
        return result

    def _refer(self, reference: str, tags: tuple[str, ...]) -> str:
        key = reference, tuple(sorted(tags[-2:]))  # a bound on the copies of one definition
        if key not in self._names:
            self._names[key] = DEFINITIONS + str(len(self._targets))
            self._targets.append((self._target(reference), key[1]))
        return self._names[key]

    def _resolved(self, node: Any) -> _Node:
        if isinstance(node, dict) and "$ref" in node:
            target = self._target(node["$ref"])
            return (target if isinstance(target, dict) else {}) | node
        return node if isinstance(node, dict) else {}

    def _values(self, given: Any, depth: int = 2) -> list[Any] | None:
        """The few values that a schema may allow, or None if they are not few."""
        node = self._resolved(given)
        if "const" in node or "enum" in node:
            return [node["const"]] if "const" in node else list(node["enum"])
        if node.get("type") in ("boolean", "null"):
            return [True, False] if node["type"] == "boolean" else [None]
        if "anyOf" not in node or not depth:
            return None
        values = []
        for branch in node["anyOf"]:
            if (some := self._values(branch, depth - 1)) is None:
                return None
            values += some
        return values

    def _bind_keys(self, node: _Node) -> None:
        """Turn `propertyNames` into `properties` or `patternProperties`."""
        if "propertyNames" not in node or "patternProperties" in node:
            return
        named, others = node.get("properties", {}), node.get("additionalProperties", True)
        values = [] if node["propertyNames"] is False else self._values(node["propertyNames"])
        if values is not None:
            keys = [key for key in values if isinstance(key, str)]
            listed = {key: schema for key, schema in named.items() if key in keys}
            node["properties"] = listed | {key: others for key in keys if key not in named}
            node["additionalProperties"] = False
        elif not named and (pattern := _key_pattern(self._resolved(node["propertyNames"]))):
            node["patternProperties"], node["additionalProperties"] = {pattern: others}, False

    def _arrange(self, node: _Node) -> None:
        """A set of few possible members is one of the arrays that repeat none, in any order."""
        values = self._values(node.get("items"))
        if values is None or "prefixItems" in node:
            return
        values = list({json.dumps(value, sort_keys=True): value for value in values}.values())
        most = node["maxItems"] = int(min(node.get("maxItems", len(values)), len(values)))
        sizes = range(int(node.get("minItems", 0)), most + 1)
        if node.get("type") != "array" or "enum" in node or most > 5:
            return
        if sum(math.perm(len(values), size) for size in sizes) <= _MAX_ARRANGEMENTS:
            arrays = [list(array) for size in sizes for array in permutations(values, size)]
            if arrays and len(json.dumps(arrays)) <= _MAX_ARRANGED_LENGTH:
                node["enum"] = arrays


def _also(node: _Node, *schemas: _Node) -> None:
    if schemas:
        node["allOf"] = [*node.get("allOf", ()), *schemas]


def _takes(node: _Node) -> bool:
    """llguidance is asked, so that no list of its limits is kept here to go stale."""
    return _takes_text(json.dumps(node, ensure_ascii=False))


@lru_cache(maxsize=1024)
def _takes_text(schema: str) -> bool:
    problem = LLMatcher.validate_grammar(f"start: %json {schema}")
    return not problem or "Unsatisfiable" in problem  # that is for the user to hear


def _key_pattern(names: _Node) -> str | None:
    if pattern := names.get("pattern") or KEY_PATTERNS.get(names.get("format", "")):
        return str(pattern)
    if "minLength" in names or "maxLength" in names:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _closest(pattern: str) -> str | None:
    candidates = patterns.relaxations(pattern)
    return next((it for it in candidates if _takes({"type": "string", "pattern": it})), None)


def _loosen_string(node: _Node) -> None:
    if "pattern" in node and not _takes({"type": "string", "pattern": node["pattern"]}):
        parts = map(_closest, patterns.conjuncts(node.pop("pattern")))
        _also(node, *({"pattern": part} for part in parts if part))
    if "format" in node and not _takes({"type": "string", "format": node["format"]}):
        name = node.pop("format")
        if name in FORMAT_UNIONS:
            _also(node, {"anyOf": [{"format": each} for each in FORMAT_UNIONS[name]]})
        elif name in FORMAT_PATTERNS and not node.keys() & {"pattern", "allOf"}:
            node["pattern"] = FORMAT_PATTERNS[name]


def _loosen_number(node: _Node) -> None:
    kind = {"type": "integer" if node.get("type") == "integer" else "number"}
    if "multipleOf" in node and not _takes(kind | {"multipleOf": node["multipleOf"]}):
        del node["multipleOf"]
    bounds = {name: node.pop(name) for name in _BOUNDS if name in node}
    clamped = {name: max(-_LARGEST_BOUND, min(at, _LARGEST_BOUND)) for name, at in bounds.items()}
    widest = {"minimum": -_LARGEST_BOUND, "maximum": _LARGEST_BOUND}
    small = {name: at for name, at in bounds.items() if abs(at) < 2**53}
    is_wide = any(abs(at) > 2**64 for at in bounds.values())  # to clamp it would lose much
    for candidate in (bounds, small) if is_wide else (bounds, clamped, widest | clamped, small):
        if not candidate or _takes(kind | candidate):
            node.update(candidate)
            return


def _loosen_object(node: _Node) -> None:
    by_pattern = node.get("patternProperties")
    if by_pattern and not _takes({"patternProperties": dict.fromkeys(by_pattern, True)}):
        del node["patternProperties"]
        others, values = node.get("additionalProperties", True), list(by_pattern.values())
        keys = "|".join(_closest(pattern) or "" for pattern in by_pattern)
        if others is False and _takes({"patternProperties": {keys: True}}):
            node["patternProperties"] = {keys: {"anyOf": values}}
        elif others is not True:
            node["additionalProperties"] = {"anyOf": [*values, others]}
    if counts := {name: node[name] for name in ("minProperties", "maxProperties") if name in node}:
        outline = {
            "type": "object",
            "properties": dict.fromkeys(node.get("properties", ()), True),
            "required": node.get("required", []),
            "additionalProperties": "patternProperties" in node
            or node.get("additionalProperties") is not False,
        }
        for name in () if _takes(outline | counts) else counts:
            del node[name]
