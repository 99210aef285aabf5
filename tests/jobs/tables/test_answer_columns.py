"""The columns that a job adds."""

import base64
import enum
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from batchmill.jobs.records import Problem
from batchmill.jobs.tables.csv_file import COLUMNS
from batchmill.jobs.tables.schema_columns import property_types
from testkit.parquet import parquet_bytes
from testkit.tables import chat, csv_rows, embeddings, finish, results, submit

TABLE = "out/results.parquet"
TOO_LONG = Problem("context_length_exceeded", "Too long.")


def written(client, answers, *flags, columns=None, **options):
    """Write both tables of a job whose rows get these answers. Returns the warnings."""
    data = parquet_bytes({"text": list(map(str, range(len(answers)))), **(columns or {})})
    job = finish(client, submit(client, io.BytesIO(data), **options), lambda it: answers[int(it)])
    results(client, job, "--format", "csv", *flags)
    return results(client, job, "--format", "parquet", *flags)


def sql(select):
    return duckdb.sql(f"select {select} from '{TABLE}'").fetchall()


def test_labels(client):
    chances = {"good": 0.25, "so so": 0.75}
    written(client, [chat("so so", label_probabilities=chances), TOO_LONG], labels=list(chances))
    frame = pd.read_parquet(TABLE)
    new = ["label", "confidence", "label_probabilities"]
    assert list(frame) == ["text", *new, "error_code", "error"]
    assert frame.loc[0, new].tolist() == ["so so", 0.75, chances]
    assert sql("label_probabilities.good, error") == [(0.25, None), (None, "Too long.")]
    first = csv_rows()[0]
    assert list(first) == [*COLUMNS, "text", *new]
    assert (first["confidence"], json.loads(first["label_probabilities"])) == ("0.75", chances)


def test_labels_that_differ_only_in_case_stay_apart(client):
    written(client, [chat("A", label_probabilities={"a": 0.1, "A": 0.9})], labels=["a", "A"])
    assert sql("label_probabilities['a'], label_probabilities['A']") == [(0.1, 0.9)]


@pytest.mark.parametrize(
    ("options", "new"),
    [
        ({"labels": ["a", "b"]}, ["label", "confidence", "label_probabilities"]),
        ({"embed": True}, ["embedding"]),
        ({"schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}, ["a"]),
        ({"schema": {"type": "array"}}, ["answer"]),
    ],
)
def test_a_job_with_no_answer_has_its_columns_all_the_same(client, options, new):
    written(client, [TOO_LONG], **options)
    assert list(pd.read_parquet(TABLE)) == ["text", *new, "error_code", "error"]


def test_embeddings(client):
    vector = np.array([0.1, -1e-9, 3], np.float32)
    packed = base64.b64encode(vector.tobytes()).decode()
    written(client, [TOO_LONG, embeddings(vector.tolist()), embeddings(packed)], embed=True)
    assert pq.read_schema(TABLE).field("embedding").type == pa.list_(pa.float32(), 3)
    failed, *others = pd.read_parquet(TABLE)["embedding"]
    assert failed is None and [each.tobytes() for each in others] == [vector.tobytes()] * 2
    assert sql("embedding[3]") == [(None,), (3,), (3,)]
    assert [row["embedding"] for row in csv_rows()] == ["", *["[0.1,-1e-9,3.0]"] * 2]


def test_a_file_of_mixed_requests_loses_no_answer(client):
    answers = [
        chat("a", label_probabilities={"a": 1.0}),
        chat("b", label_probabilities={"b": 1.0}),
        embeddings([1.0]),
        embeddings([2.0, 3.0], [4.0, 5.0]),
        chat("x", "y"),
    ]
    requests = [{"messages": [{"role": "user", "content": str(n)}]} for n in range(5)]
    job = finish(client, submit(client, requests, template=None), lambda it: answers[int(it)])
    rows = client.table(job).drop_columns(["line", "custom_id"]).to_pylist()
    assert [{name: cell for name, cell in row.items() if cell} for row in rows] == [
        {"label": "a", "confidence": 1, "label_probabilities": [("a", 1)]},
        {"label": "b", "confidence": 1, "label_probabilities": [("b", 1)]},
        {"embedding": [1]},
        {"embedding": [2, 3], "other_embeddings": [[4, 5]]},
        {"answer": "x", "other_answers": ["y"]},
    ]


class Mood(enum.Enum):
    GLAD, SAD = "glad", "sad"


class Part(BaseModel):
    name: str
    weight: float | None = None
    parts: list["Part"] = []


class Review(BaseModel):
    mood: Mood
    stars: Literal[1, 2, 3]
    bought: date | None
    at: datetime
    is_spam: bool
    main: Part | None
    counts: dict[str, int]
    span: tuple[int, float]
    either: int | str
    price: Decimal


REVIEW = {
    "mood": "glad",
    "stars": 2,
    "bought": "2024-02-29",
    "at": "2024-01-02T03:04:05+01:00",
    "is_spam": False,
    "main": {"name": "lid", "weight": 2, "parts": [{"name": "knob"}]},
    "counts": {"a": 1},
    "span": [1, 2.5],
    "either": 7,
    "price": "1.50",
}


def test_each_property_of_a_pydantic_class_is_a_typed_column(client):
    answers = [chat(json.dumps(it)) for it in (REVIEW, REVIEW | {"bought": None, "main": None})]
    assert "Warning" not in written(client, answers, schema=Review)
    assert dict(row[:2] for row in duckdb.sql(f"describe from '{TABLE}'").fetchall()) == {
        "text": "VARCHAR",
        "mood": "VARCHAR",
        "stars": "BIGINT",
        "bought": "DATE",
        "at": "TIMESTAMP WITH TIME ZONE",
        "is_spam": "BOOLEAN",
        "main": 'STRUCT("name" VARCHAR, weight DOUBLE, parts VARCHAR[])',
        "counts": "MAP(VARCHAR, BIGINT)",
        "span": "DOUBLE[]",
        "either": "VARCHAR",
        "price": "VARCHAR",
        "error_code": "VARCHAR",
        "error": "VARCHAR",
    }
    main = {"name": "lid", "weight": 2, "parts": ['{"name":"knob"}']}
    assert sql("bought, main, counts.a, span, either, price") == [
        (date(2024, 2, 29), main, 1, [1, 2.5], "7", "1.50"),
        (None, None, 1, [1, 2.5], "7", "1.50"),
    ]
    assert pd.read_parquet(TABLE)["at"][0] == datetime(2024, 1, 2, 2, 4, 5, tzinfo=UTC)


def test_an_answer_that_does_not_fit_is_kept_in_its_error(client):
    changes = [
        {"stars": 2**63},
        {"stars": True},
        {"bought": "2023-02-29"},
        {"main": {"name": "lid", "colour": "red"}},
        {"invented": 1},
    ]
    texts = ['{"mood": "gl', *(json.dumps(REVIEW | change) for change in changes)]
    answers = [chat(texts[0], finish_reason="length"), *map(chat, texts[1:])]
    assert "6 of the table's rows have an answer" in written(client, answers, schema=Review)
    expected = [(None, "answer_cut_short"), *[("glad", "answer_does_not_fit")] * 5]
    assert sql("mood, error_code") == expected
    assert [row["error_code"] for row in csv_rows()] == [code for _, code in expected]
    for (error,), text, change in zip(sql("error"), texts, [{}, *changes], strict=True):
        assert error.endswith(text) and all(f"'{name}'" in error for name in change)


def test_a_schema_that_unfolds_without_end_is_cut_off():
    levels = {
        str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcd"}}
        for n in range(40)
    }
    assert list(property_types({"$defs": levels, "$ref": "#/$defs/0"})) == list("abcd")


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
def test_an_object_has_a_column_for_the_properties_of_each_part(keyword):
    own, more = ({"properties": {name: {"type": "integer"}}} for name in "ab")
    types = property_types({**own, keyword: [{"$ref": "#/$defs/more"}], "$defs": {"more": more}})
    assert {name: typed.type for name, typed in types.items()} == dict.fromkeys("ab", pa.int64())


def test_a_rerankers_scores_are_numbers(client):
    def score(text):
        return {"id": "score-test", "data": [{"index": 0, "score": float(text)}], "usage": {}}

    job = submit(client, io.BytesIO(b"text\n10\n9.5\n"), set={"query": "Which?"})
    assert client.table(finish(client, job, score))["answer"].to_pylist() == [10, 9.5]


def test_a_clash_of_names_overwrites_nothing(client):
    properties = {name: {"type": "string"} for name in ("Text", "error", "answer")}
    answer = chat(json.dumps({"Text": "new", "error": "a property", "answer": "its own"}))
    columns = {"ERROR_CODE": ["given"], "text_2": ["given too"], "=1+1": ["=A1"]}
    written(client, [answer], columns=columns, schema={"type": "object", "properties": properties})
    assert sql("text, error_code, text_2, text_3, error_2, answer, error_code_2, error") == [
        ("0", "given", "given too", "new", "a property", "its own", None, None)
    ]
    (row,) = csv_rows()
    assert list(row.items())[len(COLUMNS) :] == [
        ("text", "0"),
        ("input_ERROR_CODE", "given"),
        ("text_2", "given too"),
        ("'=1+1", "'=A1"),
        ("Text_3", "new"),
        ("error_2", "a property"),
        ("answer_2", "its own"),
    ]


def test_further_choices_are_in_a_list(client):
    written(client, [chat("a", "b", "c")])
    assert sql("answer, other_answers") == [("a", ["b", "c"])]
    assert csv_rows()[0]["other_answers"] == '["b","c"]'


def test_a_row_for_each_choice_feeds_the_next_job(client):
    written(client, [chat("a", "b"), TOO_LONG, chat("c", "d")], "--row-per-choice")
    assert [(it["choice"], it["answer"], it["prompt_tokens"]) for it in csv_rows()[:3]] == [
        ("0", "a", "3"),
        ("1", "b", ""),
        ("", "", ""),
    ]
    second = finish(client, submit(client, TABLE, "second", template="{{ answer }}{{ text }}!"))
    results(client, second, "--format", "parquet")
    assert sql("text, choice, answer, error, answer_2") == [
        ("0", 0, "a", None, "A0!"),
        ("0", 1, "b", None, "B0!"),
        ("1", None, None, "Too long.", "1!"),
        ("2", 0, "c", None, "C2!"),
        ("2", 1, "d", None, "D2!"),
    ]
