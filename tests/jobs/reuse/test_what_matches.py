"""Anything that could change an answer prevents its reuse, and nothing else does."""

import io
from pathlib import Path

import pytest

from batchmill.jobs import JobOptions, ModelChoice
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.endpoints.identity import request_digest
from batchmill.jobs.state.job import JobModel
from testkit.counting import CountingServer, greedy, records_of, submit, work
from testkit.fleet import essence

LINES = {
    "drawn": {"prompt": "drawn"},
    "greedy": {"prompt": "greedy", "temperature": 0},
    "seeded": {"prompt": "seeded", "seed": 5},
    "chat": {"messages": [{"role": "user", "content": "chat"}], "temperature": 0},
    "today": {"messages": [{"role": "user", "content": "today"}], "temperature": 0},
}
ALL = set(LINES)
# Each job option, with another value for it and the lines that must then run again.
OPTIONS = {
    "model": ("other", ALL),
    "base": ("lender", ALL),
    "quantize": ("int8", ALL),
    "dtype": ("float16", ALL),
    "kv_dtype": ("int8", ALL),
    "aliases": ({"echo": ModelChoice(model="echo", revision="older")}, ALL),
    "seed": (1, {"drawn"}),
    "date": ("2025-01-03", {"today"}),
    "set": ({"temperature": 0.5}, {"drawn", "seeded"}),
    "sampling_defaults": ("model", ALL),
    "labels": (["yes", "no"], ALL),
    "schema": ({"type": "object"}, ALL),
    "limit": (3, set()),
    "input_format": ("jsonl", set()),
    "shard_size": (2, set()),
    "expires_in": ("1h", set()),
    "metadata": ({"a": "b"}, set()),
}
# These decide only which bodies a job has, and the whole body is compared.
MAKE_REQUESTS = {"template", "id_column", "embed"}
NEVER_REACH_A_MODEL = {"queue", "priority", "reuse"}


def check(client, first, then, expected, server=None, **options):
    """`then` computes just `expected` with the answers of `first`, and equals a fresh job."""
    job = submit(client, then(), reuse=first, **options)
    assert work(client, server) == sorted(expected)
    fresh = submit(client, then(), **options)
    work(client)
    records = records_of(client, job)
    assert essence(records) == essence(records_of(client, fresh))
    assert client.status(job).reused == len(records) - len(expected)


def done(client, requests, **options):
    job = submit(client, requests, **options)
    work(client)
    return job


def test_every_job_option_has_been_thought_about():
    """A new option goes into one of the three tables above. If it reaches a model by any way but
    a request's body, `jobs/reuse/keys.py` or `MODEL_FACTS` must compare it too."""
    names = {field.alias or name for name, field in JobOptions.model_fields.items()}
    assert names == {*OPTIONS, *MAKE_REQUESTS, *NEVER_REACH_A_MODEL}
    compared = {"location", "revision", "quantize", "dtype", "kv_dtype", "base"}
    assert set(JobModel.model_fields) == compared | {"name", "offered"}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_job_option(client, name):
    value, expected = OPTIONS[name]
    check(client, done(client, LINES.values()), LINES.values, expected, **{name: value})


@pytest.mark.parametrize("url", ENDPOINTS)
def test_every_field_of_a_body_counts(url):
    schema = ENDPOINTS[url].schema
    digests = {
        request_digest(url, {name: value})
        for name in schema.honoured() - {"model"}
        for value in (0, 1, {"a": 1, "b": 2}, {"b": 2, "a": 1})
    }
    assert len(digests) == 4 * len(schema.honoured() - {"model"})
    assert [request_digest(other, {}) for other in ENDPOINTS].count(request_digest(url, {})) == 1


def test_a_changed_body_runs_and_a_respelled_one_does_not(client):
    first = done(client, greedy("a", "b", "c", "d", max_tokens=5))
    then = [
        {"max_tokens": 5, "temperature": 0, "prompt": "a", "user": "me", "stop": None},
        *greedy("b", max_tokens=6),
        *greedy("c", max_tokens=5, stop="."),
        *greedy("D", max_tokens=5),
    ]
    check(client, first, then.copy, "bcD")


def test_a_row_that_moves_keeps_its_answer_unless_its_id_seeds_it(client):
    first = done(client, [*LINES.values(), {"custom_id": "own", "prompt": "named"}])
    then = [*greedy("new"), {"custom_id": "own", "prompt": "named"}, *LINES.values()]
    check(client, first, then.copy, ["new", "drawn"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["say c"]),
        ({"template": "Say {{ text }}"}, ["Say a", "Say b", "Say c"]),
        ({"id_column": "text"}, ["say a", "say b", "say c"]),
    ],
)
def test_a_table_s_rows(client, options, expected):
    usual = {"template": "say {{ text }}", "input_format": "csv"}
    first = done(client, io.BytesIO(b"text,n\na,1\nb,2\n"), **usual)
    check(
        client, first, lambda: io.BytesIO(b"text,n\na,7\nb,8\nc,9\n"), expected, **usual | options
    )


@pytest.mark.parametrize("changed", ["revision", "model/weights", "base/weights"])
def test_the_model_counts_as_a_worker_finds_it(client, changed):
    """The branch moves, or the folder is rewritten, after the submission."""
    for folder in ("model", "base"):
        Path(folder).mkdir()
        Path(folder, "weights").write_text("1")
    options = {} if changed == "revision" else {"model": "model", "base": "base"}
    first = done(client, greedy("a"), **options)
    check(client, first, lambda: greedy("a"), [], **options)
    job = submit(client, greedy("a"), reuse=first, **options)
    Path(changed).write_text("2")
    assert (work(client), client.status(job).reused) == (["a"], 0)


def test_the_model_s_own_dtype_and_its_branch_may_be_spelled_out(client):
    first = done(client, greedy("a"))
    submit(client, greedy("a"), reuse=first, model="echo@main", dtype="float32")
    assert work(client) == []


def test_each_variant_of_a_model_gets_its_own_answers(client):
    aliases = {name: ModelChoice(model="echo", dtype=name) for name in ("float16", "bfloat16")}
    lines = [*greedy("a", model="float16"), *greedy("a", model="bfloat16")]
    first = done(client, lines, model=None, aliases=aliases)
    check(client, first, lambda: lines[::-1], [], model=None, aliases=aliases)


def test_another_machine_takes_the_answers_and_the_manifest_says_where_each_was_made(client):
    first = done(client, greedy("a", "b"))
    job = submit(client, greedy("a", "b", "c"), reuse=first)
    assert work(client, CountingServer("other")) == ["c"]
    origins = {it.system_fingerprint: it for it in client.status(job).provenance}
    assert {it.backend: it.lines for it in origins.values()} == {"echo": 2, "other": 1}
    bodies = [record["response"]["body"] for record in records_of(client, job)]
    assert [origins[it["system_fingerprint"]].backend for it in bodies] == ["echo", "echo", "other"]
