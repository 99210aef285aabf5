"""The `text`, `reasoning` and `tools` of a Responses request, and their forms in a chat."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from batchmill.jobs.requests.errors import field_refusal, refusal, shown
from batchmill.jobs.requests.fields import RequestObject
from batchmill.jobs.requests.formats import Schema
from batchmill.jobs.requests.messages import Function, Name, only_functions


class TextFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    definition: Schema | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            reason = "must be given when, and only when, the type is 'json_schema'."
            raise field_refusal("schema", reason)
        return self

    def for_chat(self) -> dict[str, Any]:
        if self.definition is None:
            return {"type": self.type}
        return {"type": self.type, "json_schema": {"schema": self.definition}}

    def echo(self) -> dict[str, Any]:
        if self.definition is None:
            return {"type": self.type}
        given = self.model_dump(include={"type", "description", "strict"})
        return given | {"name": self.name or "answer", "schema": self.definition}


class TextOptions(RequestObject):
    NEUTRAL = {"verbosity": ("medium",)}  # noqa: RUF012

    format: TextFormat | None = None


class ReasoningOptions(RequestObject):
    # The reasoning comes whole, so a summary that is left to the server is an empty one.
    NEUTRAL = {  # noqa: RUF012
        "summary": ("auto",),
        "generate_summary": ("auto",),
        "context": ("auto",),
        "mode": ("standard",),
    }

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _FunctionTool(Function):
    HARMLESS = frozenset({"type"})
    NEUTRAL = {  # noqa: RUF012
        "async": (False,),
        "defer_loading": (False,),
        "allowed_callers": (["direct"],),
    }


def _refuse_chats_shape(given: Any) -> Any:
    if isinstance(only_functions(given), dict) and "function" in given:
        raise refusal("has the shape for a chat: move the fields of 'function' up a level.")
    return given


def _as_function(tool: Any) -> dict[str, Any]:
    _FunctionTool.model_validate(_refuse_chats_shape(tool))
    honoured = Function.honoured()
    return {key: value for key, value in tool.items() if key in honoured and value is not None}


# It stays a dict: templates print it, so the order of its keys is part of the prompt.
FunctionTool = Annotated[dict[str, Any], PlainValidator(_as_function)]


class NamedFunction(RequestObject):
    HARMLESS = frozenset({"type"})

    name: Name


def _as_choice(given: Any) -> Any:
    if given in ("none", "auto", "required"):
        return given
    if not isinstance(given, dict):
        named = '{"type": "function", "name": "…"}'
        raise refusal(f"should be 'none', 'auto', 'required' or {named}, not {shown(given)}.")
    if given.get("type") == "allowed_tools":  # it is checked with the chat's `tools`
        return {"type": "allowed_tools", "mode": given.get("mode"), "tools": given.get("tools")}
    name = NamedFunction.model_validate(_refuse_chats_shape(given)).name
    return {"type": "function", "name": name}


FunctionChoice = Annotated[str | dict[str, Any], BeforeValidator(_as_choice)]


def choice_for_chat(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(choice, str):
        return choice
    kind = choice["type"]
    return {"type": kind, kind: {key: value for key, value in choice.items() if key != "type"}}
