"""A request's messages as a template takes them. Templates differ on what an earlier call is."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from batchmill.jobs.requests.messages import Message, ToolCall
from batchmill.worker.tokenizing.chat_template import ChatTemplate

History = list[dict[str, Any]]

_KNOWS_DEVELOPER = re.compile("[\"']developer[\"']")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def histories(messages: list[Message], template: ChatTemplate) -> Iterator[History]:
    """Ways to put the same conversation, the most usual first."""
    usual = [_plain(message, template) for message in messages]
    if not any(m["role"] == "assistant" and ("tool_calls" in m or not m["content"]) for m in usual):
        yield usual
        return
    if "tool_calls" in template.source:
        yield usual
        yield _one_call_a_turn(usual)
        yield list(map(_as_on_the_wire, usual))
    written = list(map(_with_calls_as_text, usual))
    yield written
    # An answer that ended within its reasoning has no content, which some templates refuse.
    yield [m | {"content": m["content"] or m.get("thinking", " ")} for m in written]


def _plain(message: Message, template: ChatTemplate) -> dict[str, Any]:
    role = message.role
    if role == "developer" and not _KNOWS_DEVELOPER.search(template.source):
        role = "system"
    plain: dict[str, Any] = {"role": role, "content": message.content or message.refusal or ""}
    if message.name is not None:
        plain["name"] = message.name
    if message.tool_call_id is not None:
        plain["tool_call_id"] = _call_id(message.tool_call_id, template)
    if reasoning := message.reasoning_content or message.reasoning or message.thinking:
        plain |= {"reasoning_content": reasoning, "thinking": reasoning}
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call, template) for call in message.tool_calls]
    return plain


def _plain_call(call: ToolCall, template: ChatTemplate) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):  # templates expect the object, and would quote a string again
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    named = {"id": _call_id(call.id, template)} if call.id else {}
    return named | {"type": "function", "function": function}


def _call_id(given: str, template: ChatTemplate) -> str:
    """Mistral's templates insist on nine letters or digits."""
    if "[TOOL_CALLS]" not in template.source or _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: History) -> History:
    """As Llama 3 and Harmony need. Each call is followed by its own reply."""
    turns: History = []
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if "tool_calls" not in message:
            turns.append(message)
            continue
        replies = []
        while waiting and waiting[-1]["role"] == "tool":
            replies.append(waiting.pop())
        if message["content"] and "thinking" in message:  # Harmony has one place for the two
            message = {key: value for key, value in message.items() if key != "thinking"}
        for call in message["tool_calls"]:
            turns.append(message | {"tool_calls": [call]})
            own = [each for each in replies if each.get("tool_call_id") in (call.get("id"), None)]
            if own:
                replies.remove(own[0])
                turns.append(own[0])
            message = {"role": "assistant", "content": ""}
        turns += replies
    return turns


def _as_on_the_wire(message: dict[str, Any]) -> dict[str, Any]:
    """As DeepSeek's templates need: no content is null, and arguments are text."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that would drop them, and leave the tools' replies unexplained."""
    rest = dict(message)
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in rest.pop("tool_calls", ())]
    return rest | {"content": "\n".join(filter(None, [rest["content"], *calls]))}
