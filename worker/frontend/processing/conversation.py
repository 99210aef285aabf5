"""A chat request's messages as the text that its model was trained on."""

from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from batchmill.jobs.endpoints.chat import THINKING_SWITCHES, ChatRequest
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.errors import ModelError
from batchmill.worker.frontend.processing.history import History, histories
from batchmill.worker.tokenizing.chat_template import ChatTemplate, ChatTemplates, TemplateRefused
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_END_MARK = "BATCHMILL_PROMPT_ENDS_HERE"
_REPLY_MARK = "BATCHMILL_TOOL_REPLY"
_CALL_MARK = "BATCHMILL_CALL"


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
        render = partial(template.render, today=today, variables=_variables(request, template))
        try:
            text, last_content = _first_whole(request, template, render)
        except RecursionError:
            reason = "The 'arguments' of a call in 'messages' are nested too deeply; flatten them."
            raise RequestFailed("invalid_request", reason, "messages") from None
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


def spaces_replies(template: ChatTemplate) -> bool:
    """Whether the template puts a space before the assistant's words, as after `[/INST]`."""
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _END_MARK}]
    try:
        text = template.render(messages, date(2000, 1, 1), {"add_generation_prompt": False})
    except TemplateRefused:
        return False
    return f" {_END_MARK}" in text


def _first_whole(
    request: ChatRequest, template: ChatTemplate, render: Callable[[History], str]
) -> tuple[str, str]:
    """The first prompt that shows every earlier call, and the content of its last message."""
    refusals = []
    for messages in histories(request.messages, template):
        last_content = messages[-1]["content"] or ""
        if request.continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": f"{last_content}{_END_MARK} "}]
        try:
            text = render(messages)
            if _shows_calls(messages, render):
                _check_replies_shown(messages, render)
                return text, last_content
        except TemplateRefused as refusal:
            refusals.append(refusal)
    raise refusals[0]  # the last of the histories has no calls to drop, so it was refused


def _shows_calls(messages: History, render: Callable[[History], str]) -> bool:
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"{_CALL_MARK}_{len(marks)}_")
        return marks[-1]

    def marked(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, dict):  # a template that loops over an object skips these
            arguments = mark()
        return call | {"function": {"name": mark(), "arguments": arguments}}

    probe = [
        m | {"tool_calls": list(map(marked, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]
    text = render(probe) if marks else ""
    return all(each in text for each in marks)


def _check_replies_shown(messages: History, render: Callable[[History], str]) -> None:
    """Some templates silently skip a role that they do not know."""
    if any(message["role"] == "tool" for message in messages):
        marked = [m | {"content": _REPLY_MARK} if m["role"] == "tool" else m for m in messages]
        if _REPLY_MARK not in render(marked):
            reason = "This model's chat template drops 'tool' messages; send them as the user's."
            raise RequestFailed("unsupported_parameter", reason, "messages")


def _variables(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": request.tools} if request.tools else {}
    if request.documents:
        if "documents" not in template.variables:
            reason = "This model's chat template has no use for 'documents'; remove it."
            raise RequestFailed("unsupported_parameter", reason, "documents")
        variables["documents"] = request.documents
    if (effort := request.reasoning_effort) and "reasoning_effort" in template.variables:
        variables["reasoning_effort"] = _known_level(effort, template.source)
    if request.continue_final_message or request.add_generation_prompt is False:
        variables["add_generation_prompt"] = False

    extra = request.chat_template_kwargs or {}
    if taken := extra.keys() & {"messages", "chat_template", "continue_final_message", *variables}:
        reason = f"'chat_template_kwargs' cannot set '{min(taken)}', a field of the request."
        raise RequestFailed("invalid_request", reason, "chat_template_kwargs")
    given = {name: value for name, value in extra.items() if value is not None}
    return variables | _thinking_switch(request, template, given) | given


def _known_level(effort: str, source: str) -> str:
    """A template that lists its levels may have none below `low`. Nor has Harmony."""

    def is_listed(level: str) -> bool:
        return f"'{level}'" in source or f'"{level}"' in source

    has_low = is_listed("low") or "<|channel|>" in source
    return "low" if effort in ("none", "minimal") and has_low and not is_listed(effort) else effort


def _thinking_switch(
    request: ChatRequest, template: ChatTemplate, given: dict[str, Any]
) -> dict[str, bool]:
    """What `reasoning_effort` means to a template that can only think or not."""
    if request.labels:
        return {name: False for name in THINKING_SWITCHES if name in template.variables}
    if not (effort := request.reasoning_effort):
        return {}
    thinks, has_levels = effort != "none", "reasoning_effort" in template.variables
    switch = next((name for name in THINKING_SWITCHES if name in template.variables), None)
    if switch is None:
        if thinks and not has_levels:
            raise RequestFailed(
                "unsupported_parameter",
                "This model's chat template has no levels of 'reasoning_effort'. Remove it, set it "
                "to 'none', or bound the reasoning with 'thinking_token_budget'.",
                "reasoning_effort",
            )
        return {}
    if not has_levels and bool(given.get(switch, thinks)) != thinks:
        reason = f"'reasoning_effort' contradicts '{switch}' in 'chat_template_kwargs'; remove one."
        raise RequestFailed("invalid_request", reason, "reasoning_effort")
    return {switch: thinks}
