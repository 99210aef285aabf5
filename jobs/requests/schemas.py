"""Where a JSON schema holds other schemas."""

from collections.abc import Callable
from typing import Any

_BY_NAME = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_DIRECT = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def map_subschemas(keyword: str, value: Any, change: Callable[[Any], Any]) -> Any:
    """A keyword's value, with `change` applied to each schema directly within it."""
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: change(schema) for name, schema in value.items()}
    if keyword in _DIRECT:
        return list(map(change, value)) if isinstance(value, list) else change(value)
    return value
