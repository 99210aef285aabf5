"""Readers of one call in each syntax. Each starts after the opening tag and gives the calls and
their end, or raises ValueError."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batchmill.worker.frontend.processing.replies.parameters import parameter_value

GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_NAME_THEN_ARGS = re.compile(r"\s*([^\[\]{}\n]+?)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?")
_XML_END = re.compile(r"\s*</function>")
_GEMMA_NAME = re.compile(r"\s*call:([^{}<\n]+)")
_GEMMA_KEY = re.compile(r'[^:,{}\[\]"<]+')
_COLON = re.compile(r"\s*:")

Schemas = Mapping[str, dict[str, Any]]  # each function's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text


Reader = Callable[[str, int, Schemas], tuple[list[Call], int]]


def make_call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):  # some models quote the object
        arguments = json.loads(arguments or "{}")
    if not (name and isinstance(name, str) and isinstance(arguments, dict | None)):
        raise ValueError("not a call")
    written = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    (name + written).encode()  # half a surrogate pair raises
    return Call(name, written)


def read_json(text: str, position: int, _: Schemas) -> tuple[list[Call], int]:
    """An object with a name and arguments, or a list of them."""
    value, end = _json_at(text, position)
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(each, dict) for each in listed):
        raise ValueError("not a call")
    return [make_call(c.get("name"), c.get("arguments", c.get("parameters"))) for c in listed], end


def read_mistral(text: str, position: int, schemas: Schemas) -> tuple[list[Call], int]:
    """The older models write a JSON list, and the newer a name and then `[ARGS]`."""
    if text.startswith(("[", "{"), skip_space(text, position)):
        return read_json(text, position, schemas)
    named = _expect(_NAME_THEN_ARGS, text, position)
    arguments, end = _json_at(text, named.end())
    return [make_call(named[1], arguments)], end


def read_xml(text: str, position: int, schemas: Schemas) -> tuple[list[Call], int]:
    function = _expect(_XML_FUNCTION, text, position)
    name, position = function[1], function.end()
    arguments: dict[str, Any] = {}
    if text.startswith("{", position):  # as a grammar has it, if tags cannot express the schema
        arguments, position = _json_at(text, position)
    while parameter := _XML_PARAMETER.match(text, position):
        key, end = parameter[1], text.index("</parameter>", parameter.end())
        written = text[parameter.end() : end].removesuffix("\n")
        arguments[key] = parameter_value(written, key, schemas.get(name, {}))
        position = skip_space(text, end + len("</parameter>"))
    return [make_call(name, arguments)], _expect(_XML_END, text, position).end()


def read_gemma(text: str, position: int, _: Schemas) -> tuple[list[Call], int]:
    named = _expect(_GEMMA_NAME, text, position)
    arguments, end = _gemma_value(text, named.end())
    return [make_call(named[1].strip(), arguments)], end


def skip_space(text: str, position: int) -> int:
    return _expect(_SPACE, text, position).end()


def _gemma_value(text: str, position: int) -> tuple[Any, int]:
    """JSON, but keys may be bare, and a string between two quote tokens has no escapes."""
    position = skip_space(text, position)
    if text.startswith(GEMMA_QUOTE, position):
        end = text.index(GEMMA_QUOTE, start := position + len(GEMMA_QUOTE))
        return text[start:end], end + len(GEMMA_QUOTE)
    if text.startswith("None", position):  # as the template prints a null
        return None, position + len("None")
    if not text.startswith(("{", "["), position):
        return _json_at(text, position)

    closer = "}" if text[position] == "{" else "]"
    keys: list[str] = []
    values: list[Any] = []
    position = skip_space(text, position + 1)
    while not text.startswith(closer, position):
        if values:
            if not text.startswith(",", position):
                raise ValueError("no comma")
            position = skip_space(text, position + 1)
        if closer == "}":
            bare = _GEMMA_KEY.match(text, position)
            key, position = (bare[0].strip(), bare.end()) if bare else _gemma_value(text, position)
            keys.append(str(key))
            position = _expect(_COLON, text, position).end()
        value, position = _gemma_value(text, position)
        values.append(value)
        position = skip_space(text, position)
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, position + 1


def _json_at(text: str, position: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, skip_space(text, position))


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if match := pattern.match(text, position):
        return match
    raise ValueError("not a call")
