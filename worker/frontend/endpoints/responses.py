"""/v1/responses: the chat handler does the work, and its answer is rewritten as items."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Any

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.responses import ResponsesRequest, reworded
from batchmill.worker.engine.request import Completion, RequestFailed, SamplingParams
from batchmill.worker.frontend.endpoints.base import Draft, EndpointHandler, Prepared, ServedModel
from batchmill.worker.frontend.endpoints.chat import ChatHandler
from batchmill.worker.frontend.processing.prompts import Tokenized


class ResponsesHandler(EndpointHandler[ResponsesRequest]):
    url = ResponsesRequest.url

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._chat = ChatHandler(model)

    def prepare(
        self, request: ResponsesRequest, seed: int, today: date, job: str
    ) -> Prepared[ResponsesRequest]:
        return self.draft(request, seed, today, job).finish({})

    def draft(self, request: ResponsesRequest, seed: int, today: date, job: str) -> Draft:
        with _rewording():
            chat = self._chat.draft(request.chat, seed, today, job)

        def finish(tokenized: Tokenized) -> Prepared[ResponsesRequest]:
            with _rewording():
                return replace(chat.finish(tokenized), request=request)

        return chat._replace(finish=finish)

    def render(
        self, prepared: Prepared[ResponsesRequest], completions: list[Completion]
    ) -> dict[str, Any]:
        with _rewording():
            answer = self._chat.render(_as_chat(prepared), completions)
        (choice,), (engine_request,) = answer["choices"], prepared.engine_requests
        is_cut = choice["finish_reason"] == "length"
        # The ids come from the request and its tokens, so that an answer repeats down to them.
        tokens = hash((*engine_request.prompt, *completions[0].tokens))
        body = {
            "object": "response",
            "status": "incomplete" if is_cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": _items(choice["message"], is_cut, f"{engine_request.sampling.seed}/{tokens}"),
            "usage": _usage(answer["usage"]),
            **_settings(prepared.request, engine_request.sampling),
        }
        return body | ({"incomplete_reasoning": True} if choice.get("incomplete_reasoning") else {})

    def tells_dates_apart(self, request: ResponsesRequest, one: date, other: date) -> bool:
        return self._chat.tells_dates_apart(request.chat, one, other)

    def notice(self, request: ResponsesRequest) -> str | None:
        return self._chat.notice(request.chat)

    def explain(
        self, prepared: Prepared[ResponsesRequest], failure: RequestFailed
    ) -> RequestFailed:
        return _reworded(self._chat.explain(_as_chat(prepared), failure))


def _as_chat(prepared: Prepared[Any]) -> Prepared[ChatRequest]:
    return replace(prepared, request=prepared.request.chat)


def _reworded(failure: RequestFailed) -> RequestFailed:
    return RequestFailed(failure.code, *reworded(failure.message, failure.param))


@contextmanager
def _rewording() -> Iterator[None]:
    try:
        yield
    except RequestFailed as failure:
        raise _reworded(failure) from None


def _items(message: dict[str, Any], is_cut: bool, salt: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []

    def add(prefix: str, kind: str, **fields: object) -> None:
        digest = hashlib.sha256(f"{salt}/{len(items)}".encode()).hexdigest()[:24]
        items.append({"id": f"{prefix}_{digest}", "type": kind, "status": "completed", **fields})

    if reasoning := message.get("reasoning"):
        add("rs", "reasoning", summary=[], content=[{"type": "reasoning_text", "text": reasoning}])
    if (text := message["content"]) is not None:
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        add("msg", "message", role="assistant", content=[part])
    for call in message.get("tool_calls") or ():
        add("fc", "function_call", call_id=call["id"], **call["function"])
    if is_cut and items:
        items[-1]["status"] = "incomplete"
    return items


def _usage(usage: dict[str, Any]) -> dict[str, Any]:
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage["total_tokens"],
    }


def _settings(request: ResponsesRequest, sampling: SamplingParams) -> dict[str, Any]:
    """A response repeats its request's settings, with the defaults filled in."""
    text_format = request.text and request.text.format
    return {
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata or {},
        "parallel_tool_calls": request.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
        "store": False,
        "temperature": sampling.temperature,
        "text": {"format": text_format.echo() if text_format else {"type": "text"}},
        "tool_choice": request.tool_choice or "auto",
        "tools": [
            {"type": "function", "parameters": None, "strict": False, **function}
            for function in request.tools or ()
        ],
        "top_p": sampling.top_p,
        "truncation": "disabled",
    }
