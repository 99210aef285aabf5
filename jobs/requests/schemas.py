"""Where a JSON schema holds other schemas, and how `disable_additional_properties` changes it."""

from collections.abc import Callable
from typing import Any

_BY_NAME = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
# These describe the same value as the schema that holds them.
_IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else"})
_DIRECT = _IN_PLACE | {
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


def closed(schema: Any, is_part: bool = False) -> Any:
    """Forbid other keys in each object that lists its keys and says nothing of others.

    An object that several schemas describe together stays open: each would forbid the others' keys.
    """
    if not isinstance(schema, dict):
        return schema
    lists_keys = "properties" in schema or "patternProperties" in schema
    result = {}
    for keyword, value in schema.items():
        is_union = keyword in ("anyOf", "oneOf") and not (is_part or lists_keys)
        are_parts = (keyword in _IN_PLACE and not is_union) or keyword.startswith("dependen")
        result[keyword] = map_subschemas(keyword, value, _part if are_parts else closed)
    shares_keys = is_part or "$ref" in schema or not _IN_PLACE.isdisjoint(schema)
    if lists_keys and not shares_keys and "additionalProperties" not in schema:
        result["additionalProperties"] = False
        properties, required = result.get("properties", {}), schema.get("required")
        if isinstance(properties, dict) and isinstance(required, list):
            unlisted = {key: True for key in map(str, required) if key not in properties}
            result["properties"] = properties | unlisted
    return result


def _part(schema: Any) -> Any:
    return closed(schema, is_part=True)
