"""A conversation: its messages, and the tools that the model may call."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchmill.jobs.requests.errors import UNSUPPORTED, field_refusal, refusal, shown, suggestion
from batchmill.jobs.requests.fields import RequestObject

Name = Annotated[str, Field(min_length=1)]


def only_functions(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") not in (None, "function"):
        reason = f"is of type {shown(given['type'])}; only 'function' is supported."
        raise refusal(reason, UNSUPPORTED)
    return given


class _Recorded(RequestObject):
    """A part of a transcript. Libraries and data sets add their own keys, which no model reads."""

    @classmethod
    def is_harmless(cls, name: str) -> bool:
        if name in cls.HARMLESS:
            return True
        return name not in cls.NEUTRAL and not suggestion(name, cls.honoured())


class CalledFunction(_Recorded):
    HARMLESS = frozenset({"parsed_arguments"})

    name: Name
    arguments: Any = "{}"  # JSON text, as OpenAI has it, or the object itself


class ToolCall(_Recorded):
    HARMLESS = frozenset({"type", "index"})

    id: str | None = None
    function: CalledFunction


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise refusal('has a part with no type; write {"type": "text", "text": "…"}.')
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise refusal(f"has a part of type {shown(kind)}; only text is supported.", UNSUPPORTED)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise refusal("has a text part whose 'text' is not a string.")
    return text


def join_parts(content: Any) -> Any:
    return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


class Message(_Recorded):
    # These come near enough to a field's name to pass for its misspelling.
    HARMLESS = frozenset(
        {"reasoning_details", "reasoning_items", "thinking_blocks", "invalid_tool_calls"}
        | {"content_type", "extra_content", "tool_name", "username"}
    )
    # These would change the answer.
    NEUTRAL = {  # noqa: RUF012
        **dict.fromkeys(("audio", "function_call", "image", "image_url"), ()),
        **dict.fromkeys(("images", "videos", "files", "attachments", "tools", "parts"), ([],)),
        **dict.fromkeys(("prefix", "partial"), (False,)),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(join_parts)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[Annotated[ToolCall, BeforeValidator(only_functions)]] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant":
            if self.content is None:
                raise field_refusal("content", "is required.")
            if self.tool_calls:
                raise field_refusal("tool_calls", "belongs in an assistant's message.")
        return self


class Function(RequestObject):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(RequestObject):
    HARMLESS = frozenset({"type", "cache_control"})

    function: Function


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    _Tool.model_validate(only_functions(tool))
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if tool.get("type") is None:
        return {"type": "function", "function": function}
    kept = {"type": tool["type"], "function": function}
    return {key: kept[key] for key in tool if key in kept}


# A tool stays a dict: templates print it, so the order of its keys is part of the prompt.
Tool = Annotated[dict[str, Any], AfterValidator(_check_tool)]


class _FunctionName(RequestObject):
    name: Name


class ToolChoice(RequestObject):
    type: Literal["none", "auto", "required", "function"] = "function"
    function: _FunctionName | None = None

    @staticmethod
    def from_json(given: Any) -> Any:
        if given in ("none", "auto", "required"):
            return {"type": given}
        if isinstance(only_functions(given), dict) and given.get("function") is not None:
            return given
        raise refusal(
            "should be 'none', 'auto', 'required' or "
            f'{{"type": "function", "function": {{"name": "…"}}}}, not {shown(given)}.'
        )
