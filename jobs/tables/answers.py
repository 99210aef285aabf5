"""The columns that a job adds to its table, and each record's cells in them."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from batchmill.jobs.endpoints import endpoint_of
from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.options import JobOptions
from batchmill.jobs.records import Record
from batchmill.jobs.requests.errors import shown
from batchmill.jobs.tables.schema_columns import property_types

CUT_SHORT, MISFIT = "answer_cut_short", "answer_does_not_fit"  # error codes of tables alone
_VECTOR = pa.list_(pa.float32())


class Choice(NamedTuple):
    """One of an answer's outputs: a text, a label, an embedding or a score."""

    text: str = ""
    finish_reason: str = ""
    probabilities: dict[str, float] | None = None
    embedding: Any = None  # an array of float32
    score: float | None = None


class Row(NamedTuple):
    record: Record
    choice: Choice | None  # None: the line failed
    cells: dict[str, Any]  # by the name of one of our columns
    properties: dict[str, Any]  # by the name of one of the schema's


class AnswerColumns:
    def __init__(
        self, options: JobOptions, records: Iterable[Record], row_per_choice: bool
    ) -> None:
        """The `records` are read to learn what kinds of answer they hold."""
        self._row_per_choice = row_per_choice
        self._typed = property_types(options.answer_schema or {})
        survey = _Survey(options, records)
        types = {"choice": pa.int64()} if row_per_choice else {}
        if survey.label_sets:
            types |= {"label": pa.string(), "confidence": pa.float64()}
            types["label_probabilities"] = _probabilities_type(survey.label_sets)
        if survey.has_embeddings:
            widths = survey.widths
            types["embedding"] = pa.list_(pa.float32(), *widths) if len(widths) == 1 else _VECTOR
        # As text, scores would sort wrongly.
        self._is_numeric = survey.has_scores and not (survey.has_texts or survey.label_sets)
        answer = pa.float64() if self._is_numeric else pa.string()
        if (survey.has_texts or survey.has_scores) and not self._typed:
            types["answer"] = answer
        if survey.has_other_answers and not row_per_choice:
            types["other_answers"] = pa.list_(answer)
        if survey.has_other_embeddings and not row_per_choice:
            types["other_embeddings"] = pa.list_(_VECTOR)
        types |= {"error_code": pa.string(), "error": pa.string()}
        self.own = [pa.field(*each) for each in types.items()]
        self.properties = [pa.field(name, typed.type) for name, typed in self._typed.items()]

    def rows(self, record: Record) -> list[Row]:
        if error := record["error"]:
            cells = {"error_code": error["code"], "error": error["message"]}
            return [Row(record, None, cells, {})]
        choices = _choices(record)
        if self._row_per_choice:
            return [self._row(record, each, {"choice": at}) for at, each in enumerate(choices)]
        first, *others = choices
        if not others:
            return [self._row(record, first, {})]
        if first.embedding is None:
            return [self._row(record, first, {"other_answers": list(map(self._answer, others))})]
        return [self._row(record, first, {"other_embeddings": [it.embedding for it in others]})]

    def _row(self, record: Record, choice: Choice, cells: dict[str, Any]) -> Row:
        row = Row(record, choice, cells, {})
        if choice.embedding is not None:
            cells["embedding"] = choice.embedding
        elif chances := choice.probabilities:
            cells["label"], cells["label_probabilities"] = choice.text, chances
            cells["confidence"] = max(chances.values())
        elif not self._typed:
            cells["answer"] = self._answer(choice)
        elif problem := self._fill_properties(choice, row.properties):
            cells["error_code"], reason = problem
            cells["error"] = f"{reason} The answer is: {choice.text}"
        return row

    def _answer(self, choice: Choice) -> str | float | None:
        return choice.score if self._is_numeric else choice.text

    def _fill_properties(self, choice: Choice, cells: dict[str, Any]) -> tuple[str, str] | None:
        """Returns a code and a reason if some of the answer is in no cell."""
        value = None
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(choice.text)
        if not isinstance(value, dict):
            if choice.finish_reason == "length":
                return CUT_SHORT, "The JSON was cut short: raise max_tokens."
            return MISFIT, "It is not a JSON object."
        misfits = []
        for name, each in value.items():
            try:
                cells[name] = self._typed[name].cell(each)
            except (KeyError, ValueError):
                misfits.append(shown(name))
        return (MISFIT, f"No column holds the value of {', '.join(misfits)}.") if misfits else None


class _Survey:
    """The kinds of answer in a job. If it has no answer, its options tell."""

    def __init__(self, options: JobOptions, records: Iterable[Record]) -> None:
        self.label_sets: set[tuple[str, ...]] = set()  # two are enough to show that they differ
        self.widths: set[int] = set()
        self.has_scores = bool(options.template and options.set.get("query"))
        self.has_texts = self.has_other_answers = self.has_other_embeddings = False
        for record in (record for record in records if not record["error"]):
            self._add(_choices(record))
            if options.template:  # it makes the same kind of request of every row
                break
        self.has_embeddings = bool(self.widths) or options.embed
        if options.labels and not self.label_sets:
            self.label_sets.add(tuple(options.labels))
        self.has_texts |= not (self.has_embeddings or self.has_scores or self.label_sets)

    def _add(self, choices: list[Choice]) -> None:
        first, has_others = choices[0], len(choices) > 1
        if first.embedding is not None:
            self.widths.add(len(first.embedding))
            self.has_other_embeddings |= has_others
            return
        self.has_other_answers |= has_others
        self.has_scores |= first.score is not None
        self.has_texts |= first.score is None and not first.probabilities
        if first.probabilities and len(self.label_sets) < 2:
            self.label_sets.add(tuple(first.probabilities))


def _choices(record: Record) -> list[Choice]:
    assert record["response"]
    body = record["response"]["body"]
    match body:
        case {"data": [{"embedding": _}, *_]}:
            return [Choice(embedding=_vector(entry["embedding"])) for entry in body["data"]]
        case {"data": [{"score": _}, *_]}:
            scores = [entry["score"] for entry in body["data"]]
            return [Choice(orjson.dumps(score).decode(), score=score) for score in scores]
        case {"choices": [{"label_probabilities": _}, *_]}:
            chances = [choice["label_probabilities"] for choice in body["choices"]]
        case _:
            chances = []
    return [
        Choice(_text(part), part.label, chances[at] if chances else None)
        for at, part in enumerate(endpoint_of(body["id"]).answer_parts(body))
    ]


def _text(part: TextPart) -> str:
    calls = orjson.dumps(part.tool_calls).decode() if part.tool_calls else None
    return "\n".join(filter(None, [part.text, calls]))


def _vector(embedding: list[float] | str) -> Any:
    if isinstance(embedding, str):
        return np.frombuffer(base64.b64decode(embedding), "<f4")
    return np.array(embedding, np.float32)


def _probabilities_type(label_sets: set[tuple[str, ...]]) -> pa.DataType:
    """A struct is the easier to query, but DuckDB ignores the case of its fields."""
    labels, *others = label_sets
    if others or len({label.casefold() for label in labels}) < len(labels):
        return pa.map_(pa.string(), pa.float64())
    return pa.struct(dict.fromkeys(labels, pa.float64()))
