"""Scorers that have the model write an answer, and judge its text."""

import ast
import math
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal

import orjson
import regex
from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.evaluation.suites import tasks
from batchmill.jobs.evaluation.suites.tasks import (
    CompletionChoice,
    Judgement,
    Measure,
    Mistake,
    Question,
    Sample,
    Text,
)
from batchmill.jobs.options import UNLESS_NONE
from batchmill.jobs.requests.errors import shown

_GENERATION = {"max_tokens": 256, "temperature": 0}
_MAX_SAMPLES = 128  # a request's limit on `n`
_MATCH_SECONDS = 10  # scoring is part of a tick, which a runaway pattern must not stall
_SET_BY_THE_SUITE = ("model", "prompt", "messages", "n", "echo")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"((?<![\w)])[-\u2212])?[$€£]?((?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)")
_ACCOUNTING_MINUS = re.compile(r"\([$€£]?[\d.,]+\)|[\d.,]+-")
_NARROWED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # from full-width forms
_UNCLEAR_NUMBER = re.compile(r"\d,(?!\d{3}(?!\d))\d|\d\.\d+[.,]\d|\d[\s'\u2019/]\d")


def _compiles(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a valid regular expression: {error}") from None
    return pattern


Pattern = Annotated[Text, AfterValidator(_compiles)]
SampleCount = Annotated[int, Field(ge=1, le=_MAX_SAMPLES, strict=True)]


class GenerationTask(tasks.FewShotTask):
    chat: bool = False
    generation: dict[str, JsonValue] = Field(default_factory=dict)
    samples: Annotated[SampleCount | None, UNLESS_NONE] = None
    pass_at: Annotated[list[SampleCount] | None, Field(min_length=1), UNLESS_NONE] = None

    @field_validator("generation")
    @classmethod
    def _has_no_reserved_field(cls, generation: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := [name for name in _SET_BY_THE_SUITE if name in generation]:
            advice = "; set the task's 'samples' instead" if taken[0] == "n" else ""
            raise ValueError(f"'{taken[0]}' cannot be set here{advice}")
        return generation

    @field_validator("samples")
    @classmethod
    def _can_differ(cls, samples: int | None, known: ValidationInfo) -> int | None:
        if (samples or 1) > 1 and known.data.get("generation", {}).get("temperature") == 0:
            raise ValueError("they would all be the same, as generation.temperature is 0")
        return samples

    @field_validator("pass_at", mode="before")
    @classmethod
    def _as_list(cls, pass_at: object) -> object:
        return [pass_at] if isinstance(pass_at, int) else pass_at

    @field_validator("pass_at")
    @classmethod
    def _has_enough_samples(cls, ks: list[int] | None, known: ValidationInfo) -> list[int] | None:
        if ks and max(ks) > (known.data.get("samples") or 1):
            raise ValueError(f"pass@{max(ks)} needs 'samples' to be at least {max(ks)}")
        return ks and sorted(set(ks))

    @property
    def metrics(self) -> Sequence[str]:
        is_sampled = self.pass_at or (self.samples or 1) > 1
        return [f"pass@{k}" for k in self.pass_at or [1]] if is_sampled else self.METRICS

    @abstractmethod
    def accepts(self, text: str, answer: str) -> bool:
        """Whether the model's `text` is right, given the row's `answer`."""

    def request(self, examples: Sequence[Question], question: Question) -> dict[str, Any]:
        sampled = {"n": self.samples, "temperature": 1} if (self.samples or 1) > 1 else {}
        if not self.chat:
            stop = {"stop": ["\n\n"]} if examples else {}  # or it would go on to invent more
            prompt = {"prompt": self.full_prompt(examples, question)}
            return _GENERATION | sampled | stop | self.generation | prompt
        turns = [("system", self.instructions)] if self.instructions else []
        for example in examples:
            turns += [("user", example.prompt), ("assistant", example.answer)]
        turns.append(("user", question.prompt))
        messages = [{"role": role, "content": content} for role, content in turns]
        return _GENERATION | sampled | self.generation | {"messages": messages}

    def judge(self, question: Question, choices: Sequence[CompletionChoice]) -> Judgement:
        samples = [self.sample(question, choice) for choice in choices]
        first, count, right = samples[0], len(samples), sum(each.is_right for each in samples)
        measures = [Measure(pass_at(k, count, right)) for k in self.pass_at or [1]]
        text = f"{first.text}\n(judged: {first.label})" if first.label else first.text
        if count > 1:
            text = f"{right} of {count} right. The first:\n{text}"
        return Judgement(text, measures)

    def details(self, question: Question, choices: Sequence[CompletionChoice]) -> list[Sample]:
        return [self.sample(question, choice) for choice in choices] if len(choices) > 1 else []

    def sample(self, question: Question, choice: CompletionChoice) -> Sample:
        text = self.text_of(choice)
        has_answered = not choice.get("incomplete_reasoning")  # a pattern may match no text
        is_right = has_answered and self.accepts(text, question.answer)
        return Sample(text=text, is_right=is_right)

    def text_of(self, choice: CompletionChoice) -> str:
        return str((choice["message"]["content"] or "") if self.chat else choice["text"])


class ExactMatch(GenerationTask):
    scorer: Literal["exact_match"]
    ignore_case: bool = False
    ignore_punctuation: bool = False
    any_of: bool = False  # the answer is a list of right ones

    def question(self, filled: Mapping[str, str]) -> Question:
        if not filled["answer"].strip():
            raise Mistake("answer", "it is empty")
        if self.any_of and not listed(filled["answer"]):
            raise Mistake("answer", 'with any_of it must give a list, as in ["USA", "America"]')
        return super().question(filled)

    def shown_answer(self, example: Question) -> str:
        return listed(example.answer)[0] if self.any_of else example.answer

    def accepts(self, text: str, answer: str) -> bool:
        return self._plain(text) in map(self._plain, listed(answer) if self.any_of else [answer])

    def _plain(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.casefold() if self.ignore_case else text)
        if self.ignore_punctuation:
            text = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
        return " ".join(text.split())


class Number(GenerationTask):
    scorer: Literal["number"]
    pattern: Pattern | None = None
    tolerance: float = Field(0, ge=0, allow_inf_nan=False)

    def question(self, filled: Mapping[str, str]) -> Question:
        answer = filled["answer"].translate(_NARROWED).strip()
        if last_number(answer) is None:
            raise Mistake("answer", f"{shown(answer)} holds no number")
        ending = re.findall(r"\d(?:[\d.,'\u2019/]|[^\S\n](?=\d{3}\b))*", answer)[-1]
        if _UNCLEAR_NUMBER.search(ending) or _ACCOUNTING_MINUS.fullmatch(answer):
            raise Mistake("answer", f"{shown(answer)} is unclear; write a number as -1234.5")
        return super().question(filled)

    def accepts(self, text: str, answer: str) -> bool:
        given = last_number((found(self.pattern, text) or "") if self.pattern else text)
        wanted = last_number(answer)
        if given is None or wanted is None:
            return False
        return abs(given - wanted) <= Decimal(str(self.tolerance))


class Regex(GenerationTask):
    scorer: Literal["regex"]
    answer: Text | None = None
    pattern: Pattern

    def accepts(self, text: str, answer: str) -> bool:
        part = found(self.pattern, text)
        return part is not None and (self.answer is None or part.strip() == answer.strip())


class JsonSchema(GenerationTask):
    scorer: Literal["json_schema"]
    answer: Text | None = None
    definition: dict[str, JsonValue] = Field(alias="schema")

    @field_validator("definition", mode="before")
    @classmethod
    def _parse_if_text(cls, schema: object) -> object:
        try:
            return orjson.loads(schema) if isinstance(schema, str) else schema
        except orjson.JSONDecodeError as error:
            raise ValueError(f"it is neither a table nor JSON text: {error}") from None

    @field_validator("definition")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
        from jsonschema import SchemaError
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        try:
            _dialect_of(schema).check_schema(schema)
            resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
            for reference in _references(schema):
                resolver.lookup(reference)
        except SchemaError as error:
            raise ValueError(f"it is not a valid JSON schema: {error.message[:200]}") from None
        except Unresolvable as error:
            raise ValueError(f"the $ref {error.ref!r} names nothing within the schema") from None
        return schema

    @cached_property
    def _validator(self) -> Any:
        from referencing import Registry

        return _dialect_of(self.definition)(self.definition, registry=Registry())  # fetches nothing

    def accepts(self, text: str, answer: str) -> bool:
        with suppress(orjson.JSONDecodeError, RecursionError):
            return bool(self._validator.is_valid(orjson.loads(text)))
        return False


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples include a right one: an unbiased estimate of pass@k."""
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - right, k)) / draws


def listed(text: str) -> list[str]:
    """The elements of a list, as a template or pandas writes one. Empty for other text."""
    for parse in (orjson.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(values := parse(text.strip()), list):
                return [v if isinstance(v, str) else orjson.dumps(v).decode() for v in values]
    return []


def found(pattern: str, text: str) -> str | None:
    """The first match's first group, or all of the match if there are no groups."""
    try:
        match = regex.search(pattern, text, timeout=_MATCH_SECONDS, concurrent=True)
    except TimeoutError:
        raise BatchmillError(f"The pattern {shown(pattern)} is too slow: simplify it.") from None
    parts = [*match.groups(), match[0]] if match else []
    return next((part for part in parts if part is not None), None)


def last_number(text: str) -> Decimal | None:
    for sign, digits in _NUMBER.findall(text.translate(_NARROWED))[-1:]:
        number = Decimal(("-" if sign else "") + digits.replace(",", ""))
        return number if math.isfinite(number) else None
    return None


def _dialect_of(schema: dict[str, JsonValue]) -> Any:
    from jsonschema import Draft202012Validator, validators

    if not isinstance(schema.get("$schema", ""), str):
        return Draft202012Validator
    return validators.validator_for(schema, Draft202012Validator)


def _references(node: JsonValue) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(reference := node.get("$ref"), str):
            yield reference
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _references(child)
