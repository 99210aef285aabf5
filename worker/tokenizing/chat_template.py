"""A model's chat template, rendered as transformers renders it, but on a date that is given."""

import json
from collections.abc import Iterable, Mapping
from datetime import date
from functools import cache, partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields, read_optional
from batchmill.worker.tokenizing.tokenizer import Tokenizer

MAX_STEPS = 1_000_000


class TemplateRefused(Exception):
    """The template rejects this conversation, or fails on it."""


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **rest: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **rest)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _MeteredSandbox(ImmutableSandboxedEnvironment):
    """Counts loop turns and calls: templates run in the worker, which must never hang on one."""

    steps = 0

    def meter(self, tree: nodes.Template) -> nodes.Template:
        self.filters["_metered"] = self._metered
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_metered", [], [], None, None, lineno=loop.lineno)
        return tree

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(1)
        return super().call(context, function, *args, **kwargs)

    @pass_context  # or Jinja would count a loop over a constant once, as it compiles
    def _metered(self, _: Context, items: Iterable[Any]) -> list[Any]:
        self._spend(len(items := list(items)))
        return items

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            _refuse(f"it takes more than {MAX_STEPS:,} steps.")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._environment = environment = _MeteredSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        del environment.globals["lipsum"], environment.filters["random"]  # prompts must repeat
        try:
            tree = environment.parse(source)
            self.variables = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(environment.meter(tree))
        except TemplateSyntaxError as error:
            raise ModelError(f"The model's chat template is broken: {error.message}.") from None
        except (RecursionError, SyntaxError):
            raise ModelError("The model's chat template is nested too deeply.") from None
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy
        self.source = source
        self.reads_clock = "strftime_now" in source
        self._named_tokens = named_tokens

    def render(self, messages: list[dict[str, Any]], today: date, variables: dict[str, Any]) -> str:
        """The prompt, with every special token written out: tokenize it without adding any."""
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
        fixed = {"messages": messages, "strftime_now": today.strftime}
        self._environment.steps = 0
        try:
            return self._template.render({**self._named_tokens, **given, **fixed})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefused(str(error)[:500] or type(error).__name__) from None


class ChatTemplates:
    """A model's templates. A broken one raises only when chosen, so that completions still run."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._compile = cache(partial(ChatTemplate, named_tokens=tokenizer.named_tokens))
        self._sources: dict[str, Any] | ModelError
        try:
            self._sources = _read_sources(folder, tokenizer)
        except ModelError as error:
            self._sources = error

    def choose(self, tools: bool) -> ChatTemplate | None:
        """Some models have no template, and some have another for conversations with `tools`."""
        if isinstance(self._sources, ModelError):
            raise ModelError(str(self._sources))
        source = (tools and self._sources.get("tool_use")) or self._sources.get("default")
        return self._compile(source) if isinstance(source, str) else None


def _read_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """The source of each of the model's templates, by name."""
    listed = tokenizer.settings.get("chat_template")
    listed = listed or Fields.read(folder / "chat_template.json").values.get("chat_template") or {}
    try:
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        sources = {"default": listed} if isinstance(listed, str) else dict(listed)
        for name, file in (
            ("default", folder / "chat_template.jinja"),
            ("tool_use", folder / "additional_chat_templates" / "tool_use.jinja"),
        ):
            if (data := read_optional(file)) is not None:
                sources[name] = TextIOWrapper(BytesIO(data), "utf-8-sig").read()  # any line ends
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"The model's chat template cannot be read: {error!r}.") from None
    return sources
