"""A chat request's messages as the text that its model was trained on."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.requests.messages import Message, ToolCall
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError
from batchmill.worker.tokenizing.chat_template import ChatTemplate, ChatTemplates, TemplateRefused
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_END_MARK = "BATCHMILL_PROMPT_ENDS_HERE"
_REPLY_MARK = "BATCHMILL_TOOL_REPLY"
_KNOWS_DEVELOPER = re.compile("[\"']developer[\"']")


class ChatRenderer:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.templates = ChatTemplates(folder, tokenizer)

    def template_for(self, request: ChatRequest) -> ChatTemplate:
        try:
            template = self.templates.choose(tools=bool(request.tools))
        except ModelError as error:
            raise RequestFailed(error.code, str(error), "model") from None
        if template is None:
            reason = "This model has no chat template; send a 'prompt' to /v1/completions."
            raise RequestFailed("invalid_request", reason, "messages")
        return template

    def render(self, request: ChatRequest, today: date) -> str:
        template = self.template_for(request)
        try:
            messages = [_template_message(message, template) for message in request.messages]
        except RecursionError:
            reason = "The 'arguments' of a call in 'messages' are nested too deeply; flatten them."
            raise RequestFailed("invalid_request", reason, "messages") from None
        last_content = messages[-1]["content"]
        if request.continue_final_message:
            messages[-1]["content"] += _END_MARK + " "
        render = partial(template.render, today=today, variables=_variables(request, template))
        try:
            text = render(messages)
            _check_replies_shown(messages, render)
        except TemplateRefused as error:
            reason = f"The model's chat template refuses these messages: {error}"
            raise RequestFailed("invalid_request", reason, "messages") from None
        if not request.continue_final_message:
            return text

        prompt, mark, rest = text.rpartition(_END_MARK)
        if not mark or last_content.strip() not in prompt:
            reason = "The model's chat template rewrites the last message, so it cannot go on."
            raise RequestFailed("invalid_request", reason, "continue_final_message")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # as the template would trim


def _check_replies_shown(
    messages: list[dict[str, Any]], render: Callable[[list[dict[str, Any]]], str]
) -> None:
    """Some templates silently skip a role that they do not know."""
    if any(message["role"] == "tool" for message in messages):
        marked = [m | {"content": _REPLY_MARK} if m["role"] == "tool" else m for m in messages]
        if _REPLY_MARK not in render(marked):
            reason = "This model's chat template drops 'tool' messages; send them as the user's."
            raise RequestFailed("unsupported_parameter", reason, "messages")


def _variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": request.tools} if request.tools else {}
    for name in ("documents", "reasoning_effort"):
        if value := getattr(request, name):
            if name not in template.variables:
                reason = f"This model's chat template has no use for '{name}'; remove it."
                raise RequestFailed("unsupported_parameter", reason, name)
            variables[name] = value
    if request.continue_final_message or request.add_generation_prompt is False:
        variables["add_generation_prompt"] = False

    extra = request.chat_template_kwargs or {}
    if taken := extra.keys() & {"messages", "chat_template", "continue_final_message", *variables}:
        reason = f"'chat_template_kwargs' cannot set '{min(taken)}', a field of the request."
        raise RequestFailed("invalid_request", reason, "chat_template_kwargs")
    return variables | {name: value for name, value in extra.items() if value is not None}


def _template_message(message: Message, template: ChatTemplate) -> dict[str, Any]:
    role = message.role
    if role == "developer" and not _KNOWS_DEVELOPER.search(template.source):
        role = "system"
    plain: dict[str, Any] = {"role": role, "content": message.content or message.refusal or ""}
    if message.name is not None:
        plain["name"] = message.name
    if message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    if reasoning := message.reasoning_content or message.reasoning:
        plain |= {"reasoning_content": reasoning, "thinking": reasoning}

    calls = [_template_call(call) for call in message.tool_calls or ()]
    if calls and "tool_calls" in template.source:
        plain["tool_calls"] = calls
    elif calls:  # the template would drop them, and leave the tools' replies unexplained
        written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        plain["content"] = "\n".join(filter(None, [plain["content"], *written]))
    return plain


def _template_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):  # templates expect the object, and would quote a string again
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
