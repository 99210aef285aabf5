"""/v1/chat/completions."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.endpoints.generation import (
    Alternatives,
    Count,
    GenerationEndpoint,
    GenerationRequest,
)
from batchmill.jobs.requests.errors import field_refusal, shown
from batchmill.jobs.requests.messages import Message, Tool, ToolChoice
from batchmill.jobs.requests.spellings import respelt

THINKING_SWITCHES = ("enable_thinking", "thinking")  # variables of chat templates


class ChatRequest(GenerationRequest):
    url = "/v1/chat/completions"
    input_field = "messages"
    minimal_body = {"messages": [{"role": "user", "content": ""}]}  # noqa: RUF012
    NEUTRAL = {  # noqa: RUF012
        **GenerationRequest.NEUTRAL,
        "echo": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
        "audio": (),
        "chat_template": (),
        "moderation": (),
        "web_search_options": (),
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] | None = None
    tool_choice: Annotated[ToolChoice, BeforeValidator(ToolChoice.from_json)] | None = None
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: Count | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def tool_mode(self) -> str:
        """`none`, `auto`, `required` or `function`."""
        if not self.tools:
            return "none"
        return self.tool_choice.type if self.tool_choice else "auto"

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top_logprobs if self.logprobs else 0

    @property
    def logprobs_field(self) -> str:
        return "top_logprobs" if self.top_logprobs else "logprobs"

    @property
    def wants_json(self) -> bool:
        return self.tool_mode in ("required", "function") or super().wants_json

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        return respelt(given)

    @model_validator(mode="after")
    def _chat_fields_agree(self) -> Self:
        self._check_logprobs(self.n)
        self._check_labels(
            logprobs=self.logprobs,
            tool_choice=self.tool_mode in ("required", "function"),
            reasoning_effort=self.reasoning_effort not in (None, "none"),
            thinking_token_budget=self.thinking_token_budget,
            chat_template_kwargs=any(map((self.chat_template_kwargs or {}).get, THINKING_SWITCHES)),
        )
        if self.top_logprobs and not self.logprobs:
            raise field_refusal("top_logprobs", "needs 'logprobs': true.")
        if self.continue_final_message and self.add_generation_prompt:
            raise field_refusal("continue_final_message", "rules out 'add_generation_prompt'.")
        if choice := self.tool_choice:
            names = [tool["function"]["name"] for tool in self.tools or ()]
            if choice.function and choice.function.name not in names:
                reason = f"names {shown(choice.function.name)}, which is not among the 'tools'."
                raise field_refusal("tool_choice", reason)
            if choice.type == "required" and not names:
                raise field_refusal("tool_choice", "requires a call, but there are no 'tools'.")
        return self


class ChatEndpoint(GenerationEndpoint):
    schema = ChatRequest
    id_prefix = "chatcmpl-"

    def prompt_parts(self, body: dict[str, Any]) -> list[TextPart]:
        return [_as_part(message["role"], message) for message in body["messages"]]

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        return [
            _as_part(choice["finish_reason"], choice["message"])._replace(
                scores=choice.get("label_probabilities", {})
            )
            for choice in answer["choices"]
        ]


def _as_part(label: str, message: dict[str, Any]) -> TextPart:
    content = message.get("content") or ""
    pieces = content if isinstance(content, list) else [content]
    texts = (piece.get("text") if isinstance(piece, dict) else piece for piece in pieces)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return TextPart(label, "\n".join(filter(None, texts)), calls, message.get("reasoning") or "")
