"""The table of reply syntaxes, and the choice of a checkpoint's own."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from batchmill.worker.frontend.processing.replies import calls
from batchmill.worker.tokenizing.tokenizer import Tokenizer

Layout = Literal["bare", "hermes", "xml", "llama", "list", "mistral", "gemma", "harmony"]


class ReasoningSyntax(NamedTuple):
    signs: tuple[str, ...]  # a template or a tokenizer that has them all has this syntax
    opener: str
    closer: str
    header: str = ""  # starts an answer to the user
    wrapper: tuple[str, str] = ("", "")  # may stand around the answer


@dataclass(frozen=True, slots=True)
class CallSyntax:
    layout: Layout
    signs: tuple[str, ...]
    opener: str
    closer: str = ""
    read: calls.Reader = calls.read_json
    inner_tags: tuple[str, ...] = ()
    enders: tuple[str, ...] = ()  # tokens that end a turn with calls

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_tags)))


HARMONY_REASONING = ReasoningSyntax(
    ("<|channel|>", "<|message|>"),
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    header="<|channel|>final<|message|>",
)
REASONING = (
    HARMONY_REASONING,
    ReasoningSyntax(("<|channel>", "<channel|>"), "<|channel>thought", "<channel|>"),
    ReasoningSyntax(("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]"),
    ReasoningSyntax(
        ("</think>", "</response>"), "<think>", "</think>", wrapper=("<response>", "</response>")
    ),
    ReasoningSyntax(("</think>",), "<think>", "</think>"),
    ReasoningSyntax(("<think>",), "<think>", "</think>"),
)

BARE = CallSyntax("bare", (), "")  # for forced calls, if the model has no syntax that we know
HARMONY = CallSyntax(
    "harmony",
    HARMONY_REASONING.signs,
    "<|channel|>",
    inner_tags=("<|start|>", "<|message|>", "<|constrain|>", "<|end|>"),
    enders=("<|call|>", "<|return|>"),
)
_HERMES = CallSyntax("hermes", ("<tool_call>",), "<tool_call>", "</tool_call>")
_LLAMA = CallSyntax("llama", ("<|python_tag|>",), "<|python_tag|>", enders=("<|eom_id|>",))
_MISTRAL = CallSyntax("list", ("[TOOL_CALLS]",), "[TOOL_CALLS]", read=calls.read_mistral)
CALLS = (
    HARMONY,
    CallSyntax(
        "gemma",
        ("<|tool_call>",),
        "<|tool_call>",
        "<tool_call|>",
        calls.read_gemma,
        inner_tags=(calls.GEMMA_QUOTE,),
        enders=("<|tool_response>",),
    ),
    replace(_HERMES, layout="xml", signs=("<tool_call>", "<function="), read=calls.read_xml),
    _HERMES,
    replace(
        _MISTRAL,
        layout="mistral",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        inner_tags=("[ARGS]", "[CALL_ID]"),
    ),
    _MISTRAL,
    CallSyntax("list", ("<|tool_call|>",), "<|tool_call|>"),  # Granite 3
    _LLAMA,
    replace(_LLAMA, signs=("<|start_header_id|>", '"parameters": ')),
)

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PLAIN_PATTERN = re.compile(r"(?:\\[^\w]|[^\\.^$*+?()\[\]{}|])+")


class ReplySyntax(NamedTuple):
    reasoning: ReasoningSyntax | None
    calls: CallSyntax | None


def syntax_of(template: str, tokenizer: Tokenizer) -> ReplySyntax:
    """A `response_template` has the first word, then the chat template, then the vocabulary."""
    declared = _declared_fields(tokenizer.settings.get("response_template"))
    sources = str(declared).replace("\\", ""), template, set(tokenizer.added.values())

    def first(table: Any) -> Any:
        rows = (row for source in sources for row in table if all(s in source for s in row.signs))
        return next(rows, None)

    reasoning: ReasoningSyntax | None = first(REASONING)
    call_syntax: CallSyntax | None = first(CALLS)
    thinking = next((declared[name] for name in _REASONING_FIELDS if name in declared), {})
    opener, closer = _anchor(thinking, "open"), _anchor(thinking, "close")
    if opener and closer and not (reasoning and reasoning.opener in opener):
        reasoning = ReasoningSyntax((), opener, closer)
    calling = declared.get("tool_calls", {})
    opener, closer = _anchor(calling, "open"), _anchor(calling, "close")
    is_known = call_syntax and call_syntax.opener in opener
    if opener and closer and calling.get("content") == "json" and not is_known:
        call_syntax = CallSyntax("hermes", (), opener, closer)
    return ReplySyntax(reasoning, call_syntax)


def _declared_fields(response_template: Any) -> dict[str, dict[str, Any]]:
    fields = response_template.get("fields") if isinstance(response_template, dict) else None
    listed = fields.items() if isinstance(fields, dict) else ()
    return {name: field for name, field in listed if isinstance(field, dict)}


def _anchor(field: dict[str, Any], side: str) -> str:
    """The text that opens or closes a region, if it is fixed. A checkpoint's patterns never run."""
    text = field.get(side)
    if isinstance(text, list) and text:
        text = text[0]
    if isinstance(pattern := field.get(f"{side}_pattern"), str):
        pattern = pattern.removeprefix(r"\s*").removesuffix(r"\s*")
        text = _PLAIN_PATTERN.fullmatch(pattern) and re.sub(r"\\(.)", r"\1", pattern)
    return text.strip() if isinstance(text, str) else ""
