"""The items of the Responses API, and the chat messages that they stand for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from batchmill.jobs.requests.errors import UNSUPPORTED, refusal, shown
from batchmill.jobs.requests.fields import RequestObject
from batchmill.jobs.requests.messages import Name, join_parts

Text = Annotated[str, BeforeValidator(join_parts)]


class _Item(RequestObject):
    HARMLESS = frozenset({"type", "id", "status"})


class MessageItem(_Item):
    HARMLESS = _Item.HARMLESS | {"phase"}

    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class FunctionCall(_Item):
    HARMLESS = _Item.HARMLESS | {"parsed_arguments"}
    NEUTRAL = {"async": (False,), "caller": ({"type": "direct"},)}  # noqa: RUF012

    call_id: Name
    name: Name
    arguments: str


class FunctionCallOutput(_Item):
    HARMLESS = _Item.HARMLESS | {"name"}
    NEUTRAL = {"caller": ({"type": "direct"},)}  # noqa: RUF012

    call_id: Name
    output: Text


class _Thought(RequestObject):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(_Item):
    NEUTRAL = {"encrypted_content": ("",)}  # noqa: RUF012

    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None

    @property
    def text(self) -> str:
        return "\n".join(thought.text for thought in self.content or self.summary or ())


_KINDS: dict[str, type[_Item]] = {
    "message": MessageItem,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
    "reasoning": ReasoningItem,
}


def _as_item(given: Any) -> _Item:
    if not isinstance(given, dict):
        raise refusal(f"should be an object, not {shown(given)}.")
    kind = given.get("type") or "message"
    if not isinstance(kind, str) or kind not in _KINDS:
        reason = f"is of type {shown(kind)}; only {', '.join(map(repr, _KINDS))} are supported."
        raise refusal(reason, UNSUPPORTED)
    return _KINDS[kind].model_validate(given)


def _listed(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise refusal(f"should be text or a list of items, not {shown(given)}.")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Items = Annotated[list[Annotated[_Item, PlainValidator(_as_item)]], BeforeValidator(_listed)]


def as_messages(items: Iterable[_Item]) -> list[dict[str, Any]]:
    """An assistant's reasoning, words and calls are separate items, but one message."""
    messages: list[dict[str, Any]] = []

    def turn(*without: str) -> dict[str, Any]:
        """The assistant's open message, or a new one if that has any of these already."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or not last.keys().isdisjoint(without):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                turn("content")["content"] = item.content
            case MessageItem():
                messages.append({"role": item.role, "content": item.content})
            case ReasoningItem() if item.text:
                # Between calls that await their replies, it must not start another message.
                message = turn() if messages and "tool_calls" in messages[-1] else turn("content")
                earlier = message.get("reasoning")
                message["reasoning"] = f"{earlier}\n{item.text}" if earlier else item.text
            case FunctionCall():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case FunctionCallOutput():
                reply = {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
                messages.append(reply)
    return messages
