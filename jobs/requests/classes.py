"""A pydantic class, where a request written in Python takes a JSON schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from batchmill.jobs.requests.closing import closed

_DEEPEST = 5  # body.tools[0].function.parameters


def with_schemas(value: Any, key: object = None, depth: int = 0) -> Any:
    """The value with a schema for each class within it. Such a schema allows no invented keys."""
    if depth > _DEEPEST:
        return value
    if isinstance(value, Mapping):
        return {name: with_schemas(each, name, depth + 1) for name, each in value.items()}
    if isinstance(value, list):
        return [with_schemas(each, None, depth + 1) for each in value]
    if not (isinstance(value, type) and issubclass(value, BaseModel)):
        return value
    named = {"name": value.__name__, "schema": closed(value.model_json_schema())}
    if key == "response_format":
        return {"type": "json_schema", "json_schema": named}
    return {"type": "json_schema", **named} if key == "format" else named["schema"]
