"""A request's format and tools as one llguidance grammar, checked before the engine sees it."""

from functools import lru_cache
from typing import Any, Literal

from batchmill.jobs.requests.formats import AnswerFormat
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.deep_stack import MAX_FORMAT_LENGTH, on_deep_stack
from batchmill.worker.frontend.processing.call_grammars import (
    CallGrammar,
    literal,
    parameters_of,
    tagged,
)
from batchmill.worker.frontend.processing.replies.parser import ReplyParser
from batchmill.worker.frontend.processing.schemas.rewriting import enforceable
from batchmill.worker.tokenizing.tokenizer import Tokenizer

# One optional space after a comma or colon and no other: given more, a model may never stop.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_Syntax = Literal["json", "regex", "grammar", "lark"]


def grammar_for(
    answer: AnswerFormat | None, reply: ReplyParser | None, tokenizer: Tokenizer
) -> str | None:
    """The grammar, if any. A forced call overrides the answer's format: there is no content."""
    tools, header = reply.tools if reply else None, ""
    if reply and reply.reasoning and reply.needs_header:
        header = tagged(reply.reasoning.header, tokenizer)
    if tools is None:
        grammar = answer and _answer_grammar(answer)
        if answer and header:
            return _compile("lark", f"start: {header} %lark {{\n{grammar}\n}}", answer.param)
        return grammar or None
    if tools.is_bare_arguments:
        return _compile("json", _schema(parameters_of(tools.functions[0])), "tools")

    calls = CallGrammar(tools, tokenizer, _schema)
    if tools.mode != "auto":
        return _compile("lark", calls.calls_or(), "tools")
    if answer is None:
        is_strict = any(function.get("strict") for function in tools.functions)
        return _compile("lark", calls.text_then_calls(), "tools") if is_strict else None
    if answer.kind != "json":
        reason = f"'{answer.param}' rules out calling the 'tools'; remove one of them."
        raise RequestFailed("unsupported_parameter", reason, answer.param)
    _answer_grammar(answer)  # so that a fault of the schema is not blamed on the tools
    return _compile("lark", calls.calls_or(f"{header} %json {_schema(answer.value)}"), "tools")


def _answer_grammar(answer: AnswerFormat) -> str:
    if answer.kind == "json":
        return _compile("json", _schema(answer.value), answer.param)
    if answer.kind == "choice":  # as one terminal, thousands of choices cost no more than a few
        choices = " | ".join(map(literal, answer.value))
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


def _schema(schema: dict[str, Any]) -> str:
    return literal(enforceable(schema) | {"x-guidance": _LAYOUT})
