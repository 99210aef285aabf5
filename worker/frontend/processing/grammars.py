"""A request's format and tools as one llguidance grammar, checked before the engine sees it."""

import json
from functools import lru_cache
from typing import Any, Literal

from batchmill.jobs.requests.formats import AnswerFormat
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.deep_stack import MAX_FORMAT_LENGTH, on_deep_stack
from batchmill.worker.frontend.processing.schemas.rewriting import enforceable
from batchmill.worker.frontend.processing.tools import CLOSE, OPEN, ToolUse

# One optional space after a comma or colon and no other: given more, a model may never stop.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

_Syntax = Literal["json", "regex", "grammar", "lark"]


def grammar_for(answer: AnswerFormat | None, tools: ToolUse | None) -> str | None:
    """The grammar, if any. A forced call overrides the answer's format: there is no content."""
    if tools and tools.mode == "function":
        return _compile("json", _arguments(tools.functions[0]), "tools")
    if tools and tools.mode == "required":
        return _compile("lark", "start: calls\n" + _calls(tools), "tools")
    if answer is None:
        is_strict = tools and any(function.get("strict") for function in tools.functions)
        return _compile("lark", _text_then_calls(tools), "tools") if tools and is_strict else None

    if answer.kind == "json":
        grammar = _compile("json", schema := _schema(answer.value), answer.param)
        if tools is None:
            return grammar
        return _compile("lark", f"start: calls | %json {schema}\n{_calls(tools)}", "tools")
    if tools:
        reason = f"'{answer.param}' rules out calling the 'tools'; remove one of them."
        raise RequestFailed("unsupported_parameter", reason, answer.param)
    if answer.kind == "choice":  # as one terminal, thousands of choices cost no more than a few
        choices = " | ".join(map(_literal, answer.value))
        return _compile("lark", f"start: CHOICE\nCHOICE: {choices}", answer.param)
    return _compile(answer.kind, answer.value, answer.param)


@lru_cache(maxsize=32)
def _to_lark(syntax: _Syntax, text: str) -> tuple[str, str]:
    """The grammar in Lark, and why it cannot be enforced if it cannot."""
    from llguidance import LLMatcher, grammar_from, regex_to_lark

    if syntax == "regex":  # or `\d` would let the model write the digits of any script
        syntax, text = "lark", f"start: /{regex_to_lark(text, use_ascii='dw')}/"
    try:
        grammar = grammar_from(syntax, text)
    except ValueError as error:
        return "", str(error)
    except RecursionError:
        return "", "it is nested too deeply"
    problem = on_deep_stack(lambda: LLMatcher.validate_grammar(grammar))
    return f"start: %json {text}" if syntax == "json" else grammar, problem


def _compile(syntax: _Syntax, text: str, param: str) -> str:
    too_long = "", f"it is longer than {MAX_FORMAT_LENGTH:,} characters"
    grammar, problem = too_long if len(text) > MAX_FORMAT_LENGTH else _to_lark(syntax, text)
    if problem:
        cause = " ".join(problem.partition(" Enable '")[0].split())[:300].rstrip(".")
        reason = f"'{param}' cannot be enforced: {cause}. Correct or simplify it."
        raise RequestFailed("invalid_request", reason, param)
    return grammar


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark refuses DEL


def _schema(schema: dict[str, Any]) -> str:
    return _literal(enforceable(schema) | {"x-guidance": _LAYOUT})


def _arguments(function: dict[str, Any]) -> str:
    return _schema({"type": "object"} | (function.get("parameters") or _NO_PARAMETERS))


def _tag(tools: ToolUse, tag: str) -> str:
    token = tools.tags[tag]
    return _literal(tag) if token is None else f"<[{token}]>"


def _calls(tools: ToolUse) -> str:
    """The rules `calls`, `call` and `after_tag`, in the layout that the template teaches."""
    functions = " | ".join(
        _literal(f'{{"name": {_literal(function["name"])}, "arguments": ')
        + f' %json {_arguments(function)} "}}"'
        for function in tools.functions
    )
    rules = ['calls: call ("\\n" call)*' if tools.parallel else "calls: call"]
    if tools.tags:
        rules.append(f"call: {_tag(tools, OPEN)} after_tag")
        rules.append(f'after_tag: "\\n" ({functions}) "\\n" {_tag(tools, CLOSE)}')
    else:
        rules.append(f"call: {functions}")
    return "\n".join(rules)


def _text_then_calls(tools: ToolUse) -> str:
    """Any text, but once the model opens a call it must make a valid one."""
    lazy = "[lazy]" if tools.tags[OPEN] is None else ""  # text would otherwise run over the tag
    more = '("\\n" calls)?' if tools.parallel else ""
    rules = [
        f"start: WORDS | opening after_tag {more}",
        f"opening{lazy}: WORDS {_tag(tools, OPEN)}",
        r"WORDS: /(.|\n)*/",
    ]
    return "\n".join([*rules, _calls(tools)])
