"""A record beside the prompt that it answers, as text for a page: whole, or abridged for a list."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.records import AnswerUsage, Line, Record, parse_record
from batchmill.jobs.server.dashboard import prompts, reading
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store

_SHOWN_MESSAGES = 6
_SHOWN_CHOICES = 4
_WORTH_OMITTING = 100  # characters; the note would take the room of fewer


class Room(NamedTuple):
    characters: int
    lines: int


_ANSWER, _PROMPT_END = Room(800, 12), Room(240, 3)


class Passage(NamedTuple):
    label: str
    text: str
    omitted: int = 0  # characters after `text`
    ending: str = ""  # what follows those

    @classmethod
    def of(cls, part: TextPart) -> "Passage":
        calls = (orjson.dumps(call).decode() for call in part.tool_calls)
        return cls(part.label, "\n".join(filter(None, [part.text, *calls])))

    def abridged(self, start: Room, end: Room | None = None) -> "Passage":
        first = "\n".join(self.text[: start.characters].split("\n")[: start.lines])
        last = "\n".join(self.text[-end.characters :].split("\n")[-end.lines :]) if end else ""
        omitted = len(self.text) - len(first) - len(last)
        return self if omitted < _WORTH_OMITTING else Passage(self.label, first, omitted, last)


class Choice(NamedTuple):
    number: int  # from 1
    finish_reason: str
    answer: Passage
    reasoning: Passage | None

    def abridged(self) -> "Choice":
        reasoning = self.reasoning and self.reasoning.abridged(_PROMPT_END, _PROMPT_END)
        return self._replace(answer=self.answer.abridged(_ANSWER), reasoning=reasoning)


class Exchange(NamedTuple):
    record: Record  # without its response, which may be large
    prompt: list[Passage]  # none for a line that was refused at intake: its text is not kept
    choices: list[Choice]
    usage: AnswerUsage | None
    omitted_messages: int = 0  # after the first
    omitted_choices: int = 0

    @property
    def finish_reasons(self) -> Counter[str]:
        return Counter(self.usage.finish_reasons if self.usage else ())

    def abridged(self, finish_reason: str) -> "Exchange":
        """A prompt's question is usually at its end. Choices with `finish_reason` are preferred."""
        omitted = max(len(self.prompt) - _SHOWN_MESSAGES, 0)
        prompt = self.prompt[:1] + self.prompt[1 + omitted :]
        ranked = sorted(self.choices, key=lambda choice: choice.finish_reason != finish_reason)
        return self._replace(
            prompt=[passage.abridged(_PROMPT_END, _PROMPT_END) for passage in prompt],
            choices=[choice.abridged() for choice in sorted(ranked[:_SHOWN_CHOICES])],
            omitted_messages=omitted,
            omitted_choices=len(ranked[_SHOWN_CHOICES:]),
        )


def whole(store: Store, job: Job, text: bytes) -> Exchange:
    line = reading.head_of(text, _where(job))["line"]
    return _exchange(job, text, prompts.requests_of(store, job, {line}).get(line))


def abridged(
    store: Store, job: Job, texts: Sequence[bytes], finish_reason: str = ""
) -> list[Exchange]:
    lines = [reading.head_of(text, _where(job))["line"] for text in texts]
    requests = prompts.requests_of(store, job, set(lines))
    return [
        _exchange(job, text, requests.get(line)).abridged(finish_reason)
        for line, text in zip(lines, texts, strict=True)
    ]


def _exchange(job: Job, text: bytes, request: Line | None) -> Exchange:
    try:
        record = parse_record(text)
    except ValueError:
        raise reading.damaged(_where(job)) from None
    response, record["response"] = record["response"], None
    choices, usage = [], None
    if response and not record["error"]:
        with suppress(ValueError):  # a later release may have more endpoints
            endpoint = endpoint_of(response["body"].get("id", ""))
            parts = endpoint.answer_parts(response["body"])
            choices = [_choice(number, part) for number, part in enumerate(parts, start=1)]
            usage = endpoint.count(response["body"])
    return Exchange(record, list(map(Passage.of, prompts.prompt_parts(request))), choices, usage)


def _choice(number: int, part: TextPart) -> Choice:
    reasoning = Passage("reasoning", part.reasoning) if part.reasoning else None
    return Choice(number, part.label, Passage.of(part._replace(label="answer")), reasoning)


def _where(job: Job) -> str:
    return f"A result file of the job {job.id!r}"
