"""The check of a JSON value against a whole schema, by `jsonschema`, within a limit of time."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match

from batchmill.jobs.requests.errors import shown
from batchmill.jobs.requests.schemas import map_subschemas
from batchmill.worker.frontend.processing.schemas import patterns
from batchmill.worker.frontend.processing.schemas.normalizing import DEFINITIONS, UnusableSchema

CHECK_SECONDS = 2.0  # of this thread's own processor time, so a busy machine fails no line

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]


@dataclass(frozen=True, slots=True)
class _Check:
    """One check in progress."""

    definitions: dict[str, Any]
    deadline: float
    verdicts: dict[tuple[str, int], ValidationError | None] = field(default_factory=dict)


_current: ContextVar[_Check] = ContextVar("check")


def violation(schema: dict[str, Any], value: Any) -> str | None:
    """Where and how `value` breaks a normalized schema. Raises TimeoutError or RecursionError."""
    token = _current.set(_Check(schema["$defs"], time.thread_time() + CHECK_SECONDS))
    try:
        error = best_match(_Validator(schema, format_checker=_FORMATS).iter_errors(value))
    finally:
        _current.reset(token)
    if error is None:
        return None
    message = error.message.replace(repr(error.instance), shown(error.instance), 1)
    keyword = f"'{error.validator}'" if error.validator else "a schema of false"
    return f"{keyword} at {error.json_path[:200]}: {message[:200]}"


def require_checkable(schema: dict[str, Any]) -> None:
    """Raises UnusableSchema unless `violation` can work with this normalized schema."""
    keywords: set[str] = set()

    def visit(node: Any) -> None:
        if isinstance(node, dict):
            keywords.update(node)
            for pattern in node.get("pattern", ""), *node.get("patternProperties", ()):
                patterns.compiled(pattern)
            for keyword, value in node.items():
                map_subschemas(keyword, value, visit)

    try:
        Draft202012Validator.check_schema(schema, format_checker=_FORMATS)
        visit(schema)
    except SchemaError as error:
        raise UnusableSchema(f"it is not a valid schema: {error.message[:200]}") from None
    except RecursionError:
        raise UnusableSchema("it is nested too deeply") from None
    if keywords >= {"unevaluatedProperties", "patternProperties"}:  # matched with no time limit
        raise UnusableSchema("unevaluatedProperties is not supported with patternProperties")


def _seconds_left() -> float:
    if (left := _current.get().deadline - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    search = patterns.compiled(pattern).search
    return search(text, timeout=_seconds_left(), concurrent=True) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {shown(pattern)}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in by_pattern.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
    named, by_pattern = schema.get("properties", {}), schema.get("patternProperties", {})
    for key in value if isinstance(value, dict) else ():
        if key in named or any(_matches(pattern, key) for pattern in by_pattern):
            continue
        if subschema is False:
            yield ValidationError(f"the key {shown(key)} is not allowed")
        else:
            yield from validator.descend(value[key], subschema, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> _Errors:
    """In decimal, as it is written: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and (
        abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
    ):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _reference(validator: Any, reference: str, value: Any, schema: Any) -> _Errors:
    """Each verdict is kept, or a recursive union would take time exponential in its depth."""
    check, key = _current.get(), (reference, id(value))
    if key not in check.verdicts:
        target = check.definitions[reference.removeprefix(DEFINITIONS)]
        check.verdicts[key] = best_match(validator.descend(value, target))
    if error := check.verdicts[key]:  # a copy, as each caller extends its path
        keyword: Any = error.validator
        yield ValidationError(error.message, keyword, error.absolute_path, instance=error.instance)


def _timed(keyword: _Keyword) -> _Keyword:
    def apply(*arguments: Any) -> Iterable[ValidationError] | None:
        _seconds_left()
        return keyword(*arguments)

    return apply


def _starts_with_a_day(value: object) -> bool:
    """The grammar gives every year a 29th of February."""
    return not isinstance(value, str) or bool(date.fromisoformat(value[:10]))


_FORMATS = FormatChecker(())
_FORMATS.checks("date", ValueError)(_starts_with_a_day)
_FORMATS.checks("date-time", ValueError)(_starts_with_a_day)
# The library's own keywords match patterns with `re`, which cannot be stopped.
_KEYWORDS: dict[str, _Keyword] = Draft202012Validator.VALIDATORS | {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "$ref": _reference,
}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _timed(keyword) for name, keyword in _KEYWORDS.items()}
)
