"""/v1/responses, without state. A request is run as the chat that it stands for."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from batchmill.jobs.endpoints import generation
from batchmill.jobs.endpoints.base import Endpoint, Request, TextPart
from batchmill.jobs.endpoints.chat import ChatEndpoint, ChatRequest
from batchmill.jobs.options import SamplingSource
from batchmill.jobs.records import AnswerUsage
from batchmill.jobs.requests import response_options as options
from batchmill.jobs.requests.errors import UNSUPPORTED, explain, field_refusal
from batchmill.jobs.requests.fields import Integer
from batchmill.jobs.requests.items import Items, as_messages

# What each of a chat's fields is called here, where that differs.
_COUNTERPARTS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_CHAT_FIELD = re.compile(rf"(?<=')({'|'.join(_COUNTERPARTS)})(?=['.\[])")
_TRANSLATED = {"tools", "tool_choice"}  # under the same name, but in another shape


def reworded(message: str, param: str | None) -> tuple[str, str | None]:
    """A complaint about the chat, in terms of the request that was sent."""
    message = _CHAT_FIELD.sub(lambda found: _COUNTERPARTS[found[1]], message)
    return message, param and _COUNTERPARTS.get(param, param).partition(".")[0]


class ResponsesRequest(Request):
    url = "/v1/responses"
    input_field = "input"
    minimal_body = {"input": ""}  # noqa: RUF012
    HARMLESS = generation.GenerationRequest.HARMLESS - {"metadata", "prediction"}
    NEUTRAL = {  # noqa: RUF012
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),  # the reasoning comes in the clear
        "context_management": ([],),
        "max_tool_calls": (),
        "moderation": (),
        "prompt": (),
    }

    input: Annotated[Items, Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: generation.Count | None = None
    text: options.TextOptions | None = None
    reasoning: options.ReasoningOptions | None = None
    tools: list[options.FunctionTool] | None = None
    tool_choice: options.FunctionChoice | None = None
    metadata: dict[str, str] | None = None

    # These go to the chat as they are.
    parallel_tool_calls: bool = True
    sampling_defaults: SamplingSource | None = None
    temperature: generation.Temperature | None = None
    top_p: generation.Probability | None = None
    top_k: generation.TopK | None = None
    min_p: generation.Probability | None = None
    repetition_penalty: generation.RepetitionPenalty | None = None
    frequency_penalty: generation.Penalty | None = None
    presence_penalty: generation.Penalty | None = None
    seed: generation.Seed | None = None
    thinking_token_budget: Integer | None = None
    truncate_prompt_tokens: Integer | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @cached_property
    def chat(self) -> ChatRequest:
        shared = self.model_fields_set & ChatRequest.honoured() - _TRANSLATED
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [{"type": "function", "function": function} for function in self.tools or ()]
        return ChatRequest.model_validate(
            {
                **{name: getattr(self, name) for name in shared},
                "messages": system + as_messages(self.input),
                "max_tokens": self.max_output_tokens,
                "response_format": self.text and self.text.format and self.text.format.for_chat(),
                "reasoning_effort": self.reasoning and self.reasoning.effort,
                "tools": tools or None,
                "tool_choice": self.tool_choice and options.choice_for_chat(self.tool_choice),
            }
        )

    @classmethod
    def explained(cls) -> Collection[str]:
        return {*_COUNTERPARTS, "prompt"}

    @property
    def wants_json(self) -> bool:
        return self.chat.wants_json

    @property
    def uses_job_seed(self) -> bool:
        return self.chat.uses_job_seed

    @model_validator(mode="before")
    @classmethod
    def _refuse_state_and_chats_names(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, dict) else ():
            if value is not None and name in ("previous_response_id", "conversation"):
                reason = "is not supported, as nothing is kept: put the earlier items in 'input'."
                raise field_refusal(name, reason, UNSUPPORTED)
            if value is not None and name in _COUNTERPARTS:
                reason = f"is a field of a chat; {cls.url} takes '{_COUNTERPARTS[name]}'."
                raise field_refusal(name, reason, UNSUPPORTED)
        return given

    @model_validator(mode="after")
    def _is_a_valid_chat(self) -> Self:
        try:
            self.chat  # noqa: B018
        except ValidationError as error:
            code, message, param = explain(error).problem
            message, param = reworded(message, param)
            raise field_refusal(param or "input", message.partition("' ")[2], code) from None
        return self


class ResponsesEndpoint(Endpoint):
    schema = ResponsesRequest
    id_prefix = "resp_"
    created_field = "created_at"

    def count(self, answer: dict[str, Any]) -> AnswerUsage:
        return ChatEndpoint().count(_as_chat_answer(answer))

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        return ChatEndpoint().answer_parts(_as_chat_answer(answer))

    def prompt_parts(self, body: dict[str, Any]) -> list[TextPart]:
        messages = ResponsesRequest.model_validate(body).chat.messages
        return ChatEndpoint().prompt_parts({"messages": [each.model_dump() for each in messages]})

    def sort_value(self, body: dict[str, Any]) -> Any:
        return [body.get("tools"), body.get("instructions"), body.get("input")]


def _as_chat_answer(answer: dict[str, Any]) -> dict[str, Any]:
    """As much of a chat's answer as is counted and shown."""
    message: dict[str, Any] = {"tool_calls": []}
    for item in answer["output"]:
        if item["type"] == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            message["tool_calls"].append({"function": function})
        else:
            message["content" if item["type"] == "message" else "reasoning"] = "".join(
                part["text"] for part in item["content"]
            )
    finish_reason = "tool_calls" if message["tool_calls"] else "stop"
    choice = {
        "message": message,
        "finish_reason": "length" if answer["status"] == "incomplete" else finish_reason,
        "incomplete_reasoning": answer.get("incomplete_reasoning", False),
    }
    usage = answer["usage"]
    return {
        "choices": [choice],
        "usage": {
            "prompt_tokens": usage["input_tokens"],
            "completion_tokens": usage["output_tokens"],
            "prompt_tokens_details": usage["input_tokens_details"],
            "completion_tokens_details": usage["output_tokens_details"],
        },
    }
