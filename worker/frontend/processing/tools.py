"""Tool calling: which calls a request allows, and the parser of calls in the model's output."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.tokenizing.chat_template import ChatTemplate
from batchmill.worker.tokenizing.tokenizer import Tokenizer

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_CALL_START = re.compile(rf"\s*(?:{OPEN}\s*)?")
_CALL_END = re.compile(rf"\s*(?:{CLOSE})?")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class ToolUse:
    mode: str  # auto, required or function
    functions: list[dict[str, Any]]  # those that may be called
    parallel: bool
    # For a template of the Hermes kind: its two tags, each with its id if it is one token.
    tags: dict[str, int | None]

    @classmethod
    def of(cls, request: ChatRequest, template: ChatTemplate, tokenizer: Tokenizer) -> Self | None:
        """Returns None if the output is not to be parsed for calls."""
        mode = request.tool_mode
        if mode == "none":
            return None
        if mode == "auto" and "tools" not in template.variables:
            raise RequestFailed(
                "unsupported_parameter",
                "This model's chat template does not show it the 'tools'. Force a call with "
                "'tool_choice', or use a model that was trained to call tools.",
                "tools",
            )
        is_hermes = OPEN in template.source and "<function=" not in template.source
        functions = [tool["function"] for tool in request.tools or ()]
        if mode == "auto" and not is_hermes:
            if any(function.get("strict") for function in functions):
                reason = "With this model 'strict' tools need a 'tool_choice' that forces a call."
                raise RequestFailed("unsupported_parameter", reason, "tools")
            return None
        if request.tool_choice and (named := request.tool_choice.function):
            functions = [function for function in functions if function["name"] == named.name]
        tags = {tag: tokenizer.added_id(tag) for tag in (OPEN, CLOSE) if is_hermes}
        return cls(mode, functions, request.parallel_tool_calls, tags)

    def split(self, text: str) -> tuple[str | None, list[Call]]:
        """The message's content, and its calls. What is not a whole call stays text."""
        if self.mode == "function":
            return None, [Call(self.functions[0]["name"], text.strip())]
        position = 0 if self.mode == "required" else text.find(OPEN)
        words, calls = [text[: max(position, 0)]], []
        while position >= 0:
            call, end = _read_call(text, position)
            if call is None:
                end = position + 1
            else:
                calls.append(call)
                position = end
            following = text.find(OPEN, end) if self.tags else end if call else -1
            words.append(text[position:following] if following >= 0 else text[position:])
            position = following
        if not calls:
            return text, []
        return "".join(words).strip() or None, calls if self.parallel else calls[:1]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _read_call(text: str, position: int) -> tuple[Call | None, int]:
    try:
        call, end = json.JSONDecoder().raw_decode(text, _skip(_CALL_START, text, position))
        name, arguments = call["name"], call.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + arguments).encode()  # a name that is not text, or half a surrogate pair
    except (ValueError, TypeError, KeyError, RecursionError):
        return None, position
    return Call(name, arguments), _skip(_CALL_END, text, end)


def as_tool_calls(calls: list[Call], salt: str) -> list[dict[str, Any]]:
    """OpenAI's shape. The ids come from `salt`, so that an answer repeats down to them."""
    return [
        {
            "id": "call_" + hashlib.sha256(f"{salt}/{index}/{call}".encode()).hexdigest()[:24],
            "type": "function",
            "function": call._asdict(),
        }
        for index, call in enumerate(calls)
    ]
