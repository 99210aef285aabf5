"""A record beside the prompt that it answers, as text for a page: whole, or abridged for a list."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.records import AnswerUsage, Line, Record, parse_record
from batchmill.jobs.server.dashboard import prompts, reading
from batchmill.jobs.state.job import Job
from batchmill.jobs.store import Store

_SHOWN_MESSAGES = 6
_SHOWN_CHOICES = 4
_SHOWN_SCORES = 5
_SHOWN_COMPONENTS = 4
_WORTH_OMITTING = 100  # characters; the note would take the room of fewer


class Room(NamedTuple):
    characters: int
    lines: int


_ANSWER, _SHORT = Room(800, 12), Room(240, 3)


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
        reasoning = self.reasoning and self.reasoning.abridged(_SHORT, _SHORT)
        return self._replace(answer=self.answer.abridged(_ANSWER), reasoning=reasoning)


class Vector(NamedTuple):
    number: int  # from 1
    dimensions: int
    start: list[float]


class Scored(NamedTuple):
    """A label with its probability, or a document with its score."""

    score: float
    passage: Passage


class Exchange(NamedTuple):
    record: Record  # without its response, which may be large
    prompt: list[Passage]  # none for a line that was refused at intake: its text is not kept
    usage: AnswerUsage | None = None
    choices: Sequence[Choice] = ()
    vectors: Sequence[Vector] = ()
    labels: Sequence[Scored] = ()  # the likeliest first
    documents: Sequence[Scored] = ()
    omitted: Mapping[str, int] = {}  # by field; the prompt's are those after its first passage

    @property
    def finish_reasons(self) -> Counter[str]:
        return Counter(self.usage.finish_reasons if self.usage else ())

    def abridged(self, finish_reason: str) -> "Exchange":
        """A prompt's question is usually at its end. Choices with `finish_reason` are preferred."""
        prompt = self.prompt[:1] + self.prompt[1:][1 - _SHOWN_MESSAGES :]
        ranked = sorted(self.choices, key=lambda choice: choice.finish_reason != finish_reason)
        shown: dict[str, Any] = {
            "prompt": [passage.abridged(_SHORT, _SHORT) for passage in prompt],
            "choices": [choice.abridged() for choice in sorted(ranked[:_SHOWN_CHOICES])],
            "vectors": self.vectors[:_SHOWN_CHOICES],
            "labels": self.labels[:_SHOWN_SCORES],
            "documents": [
                Scored(score, passage.abridged(_SHORT))
                for score, passage in self.documents[:_SHOWN_SCORES]
            ],
        }
        omitted = {name: len(getattr(self, name)) - len(some) for name, some in shown.items()}
        return self._replace(**shown, omitted=omitted)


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
    shown = Exchange(record, _numbered(prompts.prompt_parts(request)))
    if response and not record["error"]:
        with suppress(ValueError):  # a later release may have more endpoints
            body = response["body"]
            endpoint = endpoint_of(body.get("id", ""))
            shown = _with_answer(shown, endpoint.answer_parts(body))
            return shown._replace(usage=endpoint.count(body))
    return shown


def _numbered(parts: list[TextPart]) -> list[Passage]:
    """Texts to embed or to score get numbers, by which their answers refer to them."""
    passages, seen = [], Counter[str]()
    for part in parts:
        seen[part.label] += 1
        has_number = part.label in ("input", "document") and len(parts) > 1
        label = f"{part.label} {seen[part.label]}" if has_number else part.label
        passages.append(Passage.of(part._replace(label=label)))
    return passages


def _with_answer(shown: Exchange, parts: list[TextPart]) -> Exchange:
    numbered = list(enumerate(parts, start=1))
    if parts[0].is_vector:
        return shown._replace(vectors=[_vector(number, part) for number, part in numbered])
    scores = [pair for part in parts for pair in part.scores.items()]
    if by_index := {key: score for key, score in scores if isinstance(key, int)}:
        return _with_documents(shown, by_index)
    scores.sort(key=lambda pair: -pair[1])
    return shown._replace(
        choices=[_choice(number, part) for number, part in numbered],
        labels=[Scored(score, Passage("", str(label))) for label, score in scores],
    )


def _with_documents(shown: Exchange, scores: dict[int, float]) -> Exchange:
    """The documents of a lone query move from the prompt to their scores."""
    is_lone = sum(passage.label == "query" for passage in shown.prompt) == 1
    texts = dict(enumerate(shown.prompt[1:])) if is_lone else {}
    documents = [
        Scored(score, Passage(f"document {index + 1}", texts[index].text if texts else ""))
        for index, score in scores.items()
    ]
    unranked = [passage for index, passage in texts.items() if index not in scores]
    prompt = [shown.prompt[0], *unranked] if is_lone else shown.prompt
    return shown._replace(prompt=prompt, documents=documents)


def _vector(number: int, part: TextPart) -> Vector:
    components = orjson.loads(part.text)
    return Vector(number, len(components), components[:_SHOWN_COMPONENTS])


def _choice(number: int, part: TextPart) -> Choice:
    reasoning = Passage("reasoning", part.reasoning) if part.reasoning else None
    return Choice(number, part.label, Passage.of(part._replace(label="answer")), reasoning)


def _where(job: Job) -> str:
    return f"A result file of the job {job.id!r}"
