"""A schema of any draft in one plain form, which both the rewriting and the check read."""

from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT202012, specification_with

from batchmill.jobs.requests.errors import shown
from batchmill.jobs.requests.schemas import map_subschemas

DEFINITIONS = "#/$defs/"

_NOT_CONSTRAINTS = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$defs", "definitions", "x-guidance"}
    | {"$vocabulary", "$comment", "title", "description", "default", "examples", "deprecated"}
    | {"readOnly", "writeOnly", "contentSchema", "contentMediaType"}
)
# A keyword that came after the draft which a schema names means nothing in it.
_AFTER_7 = frozenset(
    {"unevaluatedProperties", "unevaluatedItems", "dependentRequired", "dependentSchemas"}
    | {"minContains", "maxContains"}
)
_TOO_NEW = {
    DRAFT7.name: _AFTER_7,
    DRAFT6.name: _AFTER_7 | {"if"},
    DRAFT4.name: _AFTER_7 | {"if", "contains", "propertyNames"},
}


class UnusableSchema(Exception):
    """No answer could be checked against the schema. The message gives the cause."""


def normalized(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema in draft 2020-12, with every `$ref` naming one of the root's `$defs`.

    Nothing refers into the rest of it, so that can be rewritten freely. Raises UnusableSchema.
    """
    draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
    ignored = _NOT_CONSTRAINTS.union(_TOO_NEW.get(draft.name, ()))
    names: dict[int, str] = {}
    targets: list[Any] = []

    def refer(reference: Any, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            cause = f"the $ref {shown(reference)} names nothing within the schema"
            raise UnusableSchema(cause) from None
        if id(target.contents) not in names:
            names[id(target.contents)] = DEFINITIONS + str(len(targets))
            targets.append(target)
        return names[id(target.contents)]

    def visit(node: Any, resolver: Any, is_entered: bool = False) -> Any:
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("$id"), str) and not is_entered:
            resolver = resolver.in_subresource(draft.create_resource(node))
        if dynamic := sorted(node.keys() & {"$dynamicRef", "$recursiveRef"}):
            raise UnusableSchema(f"{dynamic[0]} is not supported")
        result = {
            keyword: map_subschemas(keyword, value, lambda child: visit(child, resolver))
            for keyword, value in node.items()
            if keyword not in ignored
        }
        if "$ref" in node:
            result["$ref"] = refer(node["$ref"], resolver)
        return _upgraded(result)

    try:
        # This registry has no way to retrieve anything, so no `$ref` reaches a file or a host.
        resolver = Registry[Any]().resolver_with_root(draft.create_resource(schema))
        root: dict[str, Any] = visit(schema, resolver, True)
        # `targets` grows meanwhile, so a long chain of references takes no deep recursion.
        root["$defs"] = {
            str(n): visit(it.contents, it.resolver, True) for n, it in enumerate(targets)
        }
    except (AttributeError, ValueError):
        raise UnusableSchema("it has an $id that is not a URI") from None
    except RecursionError:
        raise UnusableSchema("it is nested too deeply") from None
    return root


def _upgraded(node: dict[str, Any]) -> dict[str, Any]:
    """Respell the keywords of drafts 3 to 7."""
    rest = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], rest
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            node.setdefault(keyword, {})[name] = needs
    return node
