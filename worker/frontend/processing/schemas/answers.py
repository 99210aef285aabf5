"""Holds a request's answers to its whole schemas, of which the grammar may enforce only part."""

import json
from functools import lru_cache
from typing import Any, NoReturn

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.generation import GenerationRequest
from batchmill.jobs.requests.errors import shown
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.processing.schemas.rewriting import rewrite

_MISMATCH = "schema_mismatch"


def check_schemas(request: GenerationRequest) -> None:
    """Raises RequestFailed if a schema can be neither enforced nor checked."""
    schemas = [("tools", schema) for schema in _bound_functions(request).values()]
    if (answer := request.answer_format) and answer.kind == "json" and not _must_call(request):
        schemas.append((answer.param, answer.value))
    for param, schema in schemas:
        if problem := rewrite(schema).problem:
            reason = f"'{param}' cannot be enforced: {problem}. Correct or simplify it."
            raise RequestFailed("invalid_request", reason, param)


def check_choice(request: GenerationRequest, choice: dict[str, Any], text: str) -> None:
    """Raises RequestFailed. `text` is what the model wrote, for a choice with no `message`."""
    if choice["finish_reason"] == "length":
        return
    message = choice.get("message", {"content": text})
    if calls := message.get("tool_calls"):
        schemas = _bound_functions(request)
        for function in (call["function"] for call in calls):
            if (name := function["name"]) in schemas:
                subject = f"The call of {shown(name)}"
                _check(request, function["arguments"], schemas[name], subject, "tools")
    elif _must_call(request):
        reason = "The answer ended before its forced call was whole."
        raise RequestFailed(_MISMATCH, reason + _stop_advice(request), "tools")
    elif (answer := request.answer_format) and answer.kind == "json":
        _check(request, message["content"] or "", answer.value, "The answer", answer.param)


def _must_call(request: GenerationRequest) -> bool:
    return isinstance(request, ChatRequest) and request.tool_mode in ("required", "function")


def _bound_functions(request: GenerationRequest) -> dict[str, dict[str, Any]]:
    """The schema of each function whose calls must keep to it."""
    if not isinstance(request, ChatRequest) or request.tool_mode == "none":
        return {}
    functions = [tool["function"] for tool in request.tools or ()]
    if request.tool_choice and (named := request.tool_choice.function):
        functions = [function for function in functions if function["name"] == named.name]
    return {
        function["name"]: {"type": "object"} | (function.get("parameters") or {})
        for function in functions
        if request.wants_json or function.get("strict")
    }


def _check(
    request: GenerationRequest, text: str, schema: dict[str, Any], subject: str, param: str
) -> None:
    from batchmill.worker.frontend.processing.schemas import checking  # slow to import

    try:
        if request.include_stop_str_in_output:  # the stop token's text may follow
            value = _DECODER.raw_decode(text.lstrip())[0]
        else:
            value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        reason = f"{subject} does not parse as JSON: {str(error)[:200]}."
        raise RequestFailed(_MISMATCH, reason + _stop_advice(request), param) from None
    try:
        violation = checking.violation(_normalized(json.dumps(schema)), value)
    except Exception as error:
        if rewrite(schema).schema is None:  # llguidance took all of it, oddities included
            return
        is_slow = isinstance(error, TimeoutError)
        cause = f"it took over {checking.CHECK_SECONDS:g} s" if is_slow else type(error).__name__
        reason = f"{subject} could not be checked ({cause}). Simplify the schema or its patterns."
        raise RequestFailed(_MISMATCH, reason, param) from None
    if violation:
        reason = (
            f"{subject} breaks its schema's {violation}. This cannot be enforced while the model "
            "writes: state it in the prompt, try another seed, or simplify the schema."
        )
        raise RequestFailed(_MISMATCH, reason, param)


@lru_cache(maxsize=256)
def _normalized(text: str) -> dict[str, Any]:
    from batchmill.worker.frontend.processing.schemas.normalizing import normalized

    return normalized(json.loads(text))


def _stop_advice(request: GenerationRequest) -> str:
    has_stops = request.stop or request.stop_token_ids
    return " Remove any 'stop' or 'stop_token_ids' that can occur within it." if has_stops else ""


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
