"""A schema in the terms that llguidance enforces."""

from typing import Any


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    return schema
