"""Lark rules for tool calls, in the layout that each model was taught.

Where a layout cannot express a schema, that part is written as JSON, which its reader accepts too.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from batchmill.worker.frontend.processing.replies.calls import GEMMA_QUOTE
from batchmill.worker.frontend.processing.replies.parameters import (
    has_only,
    plain_strings,
    string_choices,
)
from batchmill.worker.frontend.processing.replies.tools import ToolUse
from batchmill.worker.tokenizing.tokenizer import Tokenizer

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"
_TAG = re.compile(r"(<\|\w+\|>)")
_PLAIN_KEY = re.compile(r"[\w.$@-]+")
_CALL_ID = "/[a-zA-Z0-9]{9}/"
_MOST_NESTING = 8


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark refuses DEL


def parameters_of(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object"} | (function.get("parameters") or _NO_PARAMETERS)


def tagged(text: str, tokenizer: Tokenizer) -> str:
    """Fixed text, in which each tag is the model's own token if it has one."""
    parts = [text] if tokenizer.added_id(text) is not None else filter(None, _TAG.split(text))
    tokens = ((part, tokenizer.added_id(part)) for part in parts)
    return " ".join(literal(part) if token is None else f"<[{token}]>" for part, token in tokens)


class CallGrammar:
    """Each public method gives a whole grammar. Use an instance once."""

    def __init__(
        self, tools: ToolUse, tokenizer: Tokenizer, as_json: Callable[[dict[str, Any]], str]
    ) -> None:
        self._tools = tools
        self._syntax = tools.syntax
        self._tokenizer = tokenizer
        self._as_json = as_json
        self._rules: list[str] = []

    def calls_or(self, other: str | None = None) -> str:
        calls = f"{self._opener()} {self._after_opener()}"
        return self._finish(f"{calls} | {other}" if other else calls)

    def text_then_calls(self) -> str:
        """Any text, but once the model opens a call it must make a valid one."""
        syntax, rest = self._syntax, self._after_opener()
        if syntax.layout == "harmony":
            words, end = self._words(), self._tag("<|end|><|start|>assistant")
            final = f"{self._tag('<|channel|>final<|message|>')} {words}"
            preamble = f"{self._tag('<|channel|>commentary<|message|>')} {words} {end}"
            return self._finish(f"({preamble})? ({final} | {rest})")
        if syntax.layout == "llama":
            names = " | ".join(literal(literal(each["name"])) for each in self._tools.functions)
            call = rf'/\s*\{{\s*"name"\s*:\s*/ ({names}) {_ANY_TEXT}'
            self._rules.append(f"PROSE: {_ANY_TEXT} & ~({call})")
            return self._finish(f"PROSE? | {self._opener()} {rest}")
        if self._tokenizer.added_id(syntax.opener) is None:
            # Text would otherwise run over the tag.
            opening = self._rule(f"{_ANY_TEXT} {literal(syntax.opener)}", "[lazy]")
            return self._finish(f"{_ANY_TEXT} | {opening} {rest}")
        return self._finish(f"{self._words()} ({self._opener()} {rest})?")

    def _finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _tag(self, text: str) -> str:
        return tagged(text, self._tokenizer)

    def _words(self) -> str:
        """llguidance matches no pattern to a token such as <b>, though it is plain text to us."""
        tokenizer = self._tokenizer
        tags = [
            str(token)
            for token, text in sorted(tokenizer.added.items())
            if text.startswith("<") and text.endswith(">")
            if token not in tokenizer.special_ids and text != self._syntax.opener
        ]
        more = f" (<[{','.join(tags)}]> /(?s:.+)/?)*" if tags else ""
        return self._rule(f"/(?s:.+)/?{more}")

    def _opener(self) -> str:
        layout, opener = self._syntax.layout, self._syntax.opener
        if layout == "llama":
            return "" if self._tokenizer.added_id(opener) is None else f"{self._tag(opener)}?"
        return "" if layout in ("bare", "harmony") else self._tag(opener)

    def _after_opener(self) -> str:
        layout = self._syntax.layout
        call = self._rule(" | ".join(map(self._call, self._tools.functions)))
        between = {
            "bare": '"\\n"',
            "llama": '("; " | "\\n")',
            "list": '", "',
            "hermes": f'"\\n" {self._opener()}',
            "xml": f'"\\n" {self._opener()}',
        }.get(layout, self._opener())
        # A Harmony call ends the turn.
        more = f" ({between} {call})*" if self._tools.parallel and layout != "harmony" else ""
        if layout in ("hermes", "xml") and more:
            more += ' "\\n"?'  # Nemotron ends each call with one, which must not force another
        return self._rule(f'" "? "[" {call}{more} "]"' if layout == "list" else call + more)

    def _call(self, function: dict[str, Any]) -> str:
        name, schema, layout = function["name"], parameters_of(function), self._syntax.layout
        closer = self._tag(self._syntax.closer)
        if layout == "xml":
            start, end = literal(f"\n<function={name}>\n"), literal("</function>\n")
            return f"{start} {self._xml_arguments(schema)} {end} {closer}"
        if layout == "gemma":
            return f"{literal(f'call:{name}')} {self._gemma_value(schema, schema)} {closer}"
        arguments = self._json(schema, schema)
        if layout == "mistral":
            has_ids = self._tokenizer.added_id("[CALL_ID]") is not None
            call_id = f"({self._tag('[CALL_ID]')} {_CALL_ID})?" if has_ids else ""
            return f"{literal(name)} {call_id} {self._tag('[ARGS]')} {arguments}"
        if layout == "harmony":
            to, channel = literal(f" to=functions.{name}"), self._tag("<|channel|>commentary")
            kind = f'(" " {self._tag("<|constrain|>")}? "json")?'
            return (
                f"({to} {channel} | {channel} {to}) {kind} {self._tag('<|message|>')} {arguments}"
            )
        key = "parameters" if layout == "llama" else "arguments"
        start = literal(f'{{"name": {literal(name)}, "{key}": ')
        if layout == "list":
            return rf'{start} {arguments} (", \"id\": \"" {_CALL_ID} "\"")? "}}"'
        call = f'{start} {arguments} "}}"'
        return f'"\\n" {call} "\\n" {closer}' if layout == "hermes" else call

    def _json(self, schema: Any, root: dict[str, Any]) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return f"%json {self._as_json(shared | own if '$ref' in literal(own) else own)}"

    def _xml_arguments(self, schema: dict[str, Any]) -> str:
        if not _is_record(schema):
            return f'{self._json(schema, schema)} "\\n"'
        parameters = []
        for key, value in schema["properties"].items():
            strings = plain_strings(value, schema)
            if any(has_only(each, "string") for each in strings):
                written = self._rule(f'{_ANY_TEXT} "</parameter>"', "[lazy]")
            else:
                forms = [literal(choice) for each in strings for choice in string_choices(each)]
                if not string_choices(value):
                    forms.append(self._json(value, schema))
                written = f'({" | ".join(forms)}) "\\n</parameter>"'
            start = literal(f"<parameter={key}>\n")
            optional = "" if key in schema.get("required", ()) else "?"
            parameters.append(f'({start} {written} "\\n"){optional}')
        return " ".join(parameters)

    def _gemma_value(self, schema: Any, root: dict[str, Any], depth: int = 0) -> str:
        quote = self._tag(GEMMA_QUOTE)
        if has_only(schema, "string"):
            if self._tokenizer.added_id(GEMMA_QUOTE) is None:
                return f"{quote} {self._rule(f'{_ANY_TEXT} {quote}', '[lazy]')}"
            return f"{quote} /(?s:.+)/? {quote}"
        if choices := string_choices(schema):
            return f"{quote} ({' | '.join(map(literal, choices))}) {quote}"
        if depth < _MOST_NESTING and has_only(schema, "array", "items") and "items" in schema:
            item = self._rule(self._gemma_value(schema["items"], root, depth + 1))
            return f'"[" ({item} ("," {item})*)? "]"'
        if depth >= _MOST_NESTING or not _is_record(schema):
            forms = [self._gemma_value(each, root) for each in plain_strings(schema, root)]
            return f"({' | '.join([*forms, self._json(schema, root)])})"

        # From the last key back: what may follow a pair, and what may come first.
        required, following, first = schema.get("required", ()), "", '""'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):  # as the template
            value = self._gemma_value(schema["properties"][key], root, depth + 1)
            pair = self._rule(f"{literal(f'{key}:')} {value}")
            first = self._rule(f"{pair} {following}" + ("" if key in required else f" | {first}"))
            following = self._rule(f'("," {pair}){"" if key in required else "?"} {following}')
        return f'"{{" {first} "}}"'


def _is_record(schema: Any) -> bool:
    """Whether the schema only lists an object's properties, so that each can be written alone."""
    if not has_only(schema, "object", "properties", "required", "additionalProperties"):
        return False
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    if schema.get("additionalProperties") or re.search(r'"\$ref": "#(?!/\$?def)', literal(schema)):
        return False
    is_listed = all(isinstance(key, str) and key in properties for key in required)
    return is_listed and all(map(_PLAIN_KEY.fullmatch, properties))
