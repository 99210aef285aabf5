"""--labels, --schema, --embed and --limit, as far as the requests that they make."""

import io
import itertools
import json
import random

import numpy as np
import pydantic
import pytest
from typer.testing import CliRunner

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.cli.schedule import app
from batchmill.jobs.errors import UsageError
from batchmill.jobs.inputs import InputError, InputFile
from batchmill.jobs.schedules import registry
from batchmill.jobs.state import catalog
from batchmill.jobs.submit.intake import stage
from testkit.parquet import parquet_bytes
from testkit.reading import read

TABLE = "text\nGood\nBad\nUgly\n"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class Review(pydantic.BaseModel):
    stars: int


def bodies(data=TABLE, template="{{ text }}", **options):
    return [json.loads(line.body) for line in read(data, template=template, **options)]


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        ("good, very bad ,1", ["good", "very bad", "1"]),
        ('"yes, but", no', ["yes, but", "no"]),
        ('["a, b", " c", 3]', ["a, b", " c", "3"]),
        ("a, b\n\nc\n", ["a, b", "c"]),
        ("[none],it's 5\" long", ["[none]", "it's 5\" long"]),
        ((0, 1), ["0", "1"]),
        (np.unique([1, 0, 1]), ["0", "1"]),
    ],
)
def test_each_spelling_of_labels_reaches_the_bodies(given, labels):
    assert [body["labels"] for body in bodies(labels=given)] == [labels] * 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"labels": "a"}, "from 2 to 1,000 labels, not 1"),
        ({"labels": ""}, "not 0"),
        ({"labels": list(range(1001))}, "not 1,001"),
        ({"labels": "a,b,"}, "an empty label"),
        ({"labels": ["a", "b", "a "]}, "'a' more than once"),
        ({"labels": ["a", None]}, "None, which is not UTF-8 text"),
        ({"labels": "a," + "b" * 257}, "over 256 characters"),
        ({"labels": '"a,b'}, "stray quote"),
        ({"schema": [1]}, "as an object, or a pydantic class"),
        ({"limit": 0}, "greater than or equal to 1"),
        ({"labels": "a,b", "schema": {}}, "'schema': it cannot be combined with --labels"),
        ({"labels": "a,b", "embed": True}, "'embed': it cannot be combined with --labels"),
        ({"schema": {}, "embed": True}, "with --schema"),
        ({"labels": "a,b", "set": {"guided_choice": ["a"]}}, "with --set guided_choice"),
        ({"schema": Review, "set": {"response_format": {}}}, "with --set response_format"),
        ({"embed": True, "set": CHAT}, "with --set messages"),
    ],
)
def test_a_wrong_or_contradictory_option_is_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        JobOptions.check(**options)


def test_a_line_with_a_format_of_its_own_keeps_it():
    lines = [CHAT | {"guided_regex": "a+"}, CHAT | {"labels": ["x", "y"]}, CHAT]
    data = "\n".join(map(json.dumps, lines))
    labelled = bodies(data, None, labels="a,b")
    assert [body.get("labels") for body in labelled] == [None, ["x", "y"], ["a", "b"]]
    formatted = bodies(data, None, schema=Review)
    assert ["response_format" in body for body in formatted] == [False, False, True]


@pytest.mark.parametrize(
    "options", [{"labels": ["a", "b"]}, {"schema": Review}, {"embed": True}, {"limit": 1}]
)
def test_each_option_is_stored_in_a_format_that_the_first_release_declines(tmp_path, options):
    client, chosen = Client(str(tmp_path)), JobOptions(model="echo", **options)
    job = catalog.load(client.store, client.submit([CHAT], options=chosen))
    assert (job.format, job.options) == (2, chosen)
    assert options.keys() <= json.loads(job.encode())["options"].keys()
    assert options.keys().isdisjoint(JobOptions().model_dump())


def test_the_flags_read_files(tmp_path):
    (table := tmp_path / "in.csv").write_text(TABLE)
    (tmp_path / "labels").write_text("a, b\nc\n")
    (tmp_path / "schema").write_text(json.dumps(Review.model_json_schema()))
    store = Client(str(tmp_path / "store")).store
    for name, value in (("labels", ["a, b", "c"]), ("schema", Review)):
        words = ["add", name, str(table), "--cron", "0 2 * * *", "--store", store.address]
        words += ["--model", "m", "--template", "{{ text }}", "--limit", "2"]
        CliRunner().invoke(
            app, [*words, f"--{name}", f"@{tmp_path / name}"], catch_exceptions=False
        )
        expected = JobOptions(model="m", template="{{ text }}", limit=2, **{name: value})
        assert registry.read(store, name)[0].options == expected


def test_a_limit_reads_no_more_than_the_start_of_an_endless_input(tmp_path):
    client, options = Client(str(tmp_path)), JobOptions(model="echo", limit=3)
    job = client.submit(itertools.repeat(CHAT), options=options)
    assert client.status(job).request_counts.total == 3


def test_rows_become_embeddings_or_scores():
    (line,) = read("text\nGood\n", template="query: {{ text }}", embed=True, set={"dimensions": 8})
    assert line.url == "/v1/embeddings"
    assert json.loads(line.body) == {"model": "m", "input": "query: Good", "dimensions": 8}
    bare, chat = read("\n".join(map(json.dumps, [{"input": "Good"}, CHAT])), embed=True)
    assert (bare.url, chat.param) == ("/v1/embeddings", "input")
    (line,) = read("q,text\nWhy?,Good\n", template="{{ text }}", set={"query": "{{ q }}"})
    assert line.url == "/v1/score"
    assert json.loads(line.body) == {"model": "m", "text_1": "Why?", "text_2": "Good"}


def test_a_default_that_labels_cannot_honour_is_refused_at_once():
    with pytest.raises(InputError, match="--set 'n' does not go with 'labels'"):
        bodies(labels="a,b", set={"n": 2})
    assert bodies(labels="a,b", set={"n": 1, "max_tokens": 1, "temperature": 0})


def test_a_limit_reads_little_of_a_parquet_file_and_still_tells_two_apart(tmp_path):
    sizes = []

    class Counted(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

    def staged(texts):
        data = parquet_bytes({"text": texts}, row_group_size=100)
        options = JobOptions(model="m", template="{{ text }}", limit=3)
        file = InputFile("in.parquet", lambda: Counted(data))
        return stage(Client(str(tmp_path)).store, "job", [file], options, {}), len(data)

    texts = [random.Random(row).randbytes(1000).hex() for row in range(4000)]
    job, size = staged(texts)
    assert job.total == 3 and sum(sizes) < size / 8
    assert staged(texts)[0].digest == job.digest != staged(["other", *texts[1:]])[0].digest
