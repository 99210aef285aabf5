"""Chooses the schema that a grammar enforces: the user's own if llguidance takes it."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from batchmill.worker.engine.sampling.deep_stack import MAX_FORMAT_LENGTH, on_deep_stack


class Rewrite(NamedTuple):
    schema: dict[str, Any] | None = None  # None if the user's own is to be used
    problem: str | None = None  # why it can be neither enforced nor checked


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """If no rewriting helps, this is the schema itself, and compiling it gives the cause."""
    return rewrite(schema).schema or schema


def rewrite(schema: dict[str, Any]) -> Rewrite:
    text = json.dumps(schema | {"x-guidance": {}}, ensure_ascii=False)
    return Rewrite() if len(text) > MAX_FORMAT_LENGTH else _rewrite(text)


@lru_cache(maxsize=256)
def _rewrite(text: str) -> Rewrite:
    from llguidance import LLMatcher

    if not on_deep_stack(lambda: LLMatcher.validate_grammar(f"start: %json {text}")):
        return Rewrite()

    from batchmill.worker.frontend.processing.schemas import checking, loosening, normalizing

    try:
        checking.require_checkable(schema := normalizing.normalized(json.loads(text)))
        return Rewrite(loosening.loosened(schema))
    except normalizing.UnusableSchema as error:
        return Rewrite(problem=str(error))
    except RecursionError:
        return Rewrite(problem="it is nested too deeply")
