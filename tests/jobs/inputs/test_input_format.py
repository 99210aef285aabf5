"""`--input-format` overrules what a file's name and first bytes suggest."""

import json
from pathlib import Path

import pytest

from batchmill.jobs import Client, InputRefused, JobConflict, JobOptions
from batchmill.jobs.inputs import InputError
from batchmill.jobs.schedules import editing, firing
from testkit.evaluating import command
from testkit.fleet import cli, codes, folder_records
from testkit.reading import gist, read

TEMPLATE = "{{ text }}"
LINES = '{"prompt": "a"}\n{"prompt": "b"}\n'


def texts(lines):
    """Each line's prompt, or its error's code."""
    return [
        body if isinstance(body, str) else body.get("prompt") or body["messages"][0]["content"]
        for _, body in gist(lines)
    ]


@pytest.fixture
def misnamed(tmp_path, monkeypatch):
    """A CSV file that is taken for JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    Path("rows.json").write_text("text\na\nb\n")
    return "rows.json"


@pytest.mark.parametrize(
    ("input_format", "name", "data", "expected"),
    [
        ("csv", "in.json", "id,text\n1,a\n", ["a"]),
        ("csv", "in.json", "id;text\n1;a,b\n", ["a,b"]),
        ("csv", "in.tsv", "text\na\tb\n", ["a\tb"]),
        ("tsv", "in.csv", "text\na, b\n", ["a, b"]),
        ("jsonl", "in.csv", 'broken\n{"text": "a"}\n', ["invalid_json", "a"]),
        ("json", "in", '[1, {"text": "a"}]', ["invalid_request", "a"]),
        ("json", "in", '{"text": "a"} {"text": "b"}', ["a", "b"]),
    ],
)
def test_a_stated_format_reads_what_detection_would_not(input_format, name, data, expected):
    assert texts(read(data, name, template=TEMPLATE, input_format=input_format)) == expected
    try:
        detected = texts(read(data, name, template=TEMPLATE))
    except InputError:
        detected = None
    assert detected != expected


@pytest.mark.parametrize(
    ("input_format", "data"),
    [
        ("jsonl", LINES),
        ("jsonl", LINES.replace("\n", "\r").encode("utf-16")),
        ("jsonl", LINES.replace('"a"', f'"{"a" * (2 << 20)}"')),
        ("jsonl", ""),
        ("json", '[{"prompt": "a"},\n{"prompt": "b"}]'),
        ("json", '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}\n'),
        ("json", ""),
    ],
    ids=["lines", "utf-16", "long line", "no lines", "array", "pretty", "no items"],
)
def test_stating_the_detected_format_changes_nothing(input_format, data):
    assert read(data, input_format=input_format) == read(data)


@pytest.mark.parametrize(
    ("input_format", "template", "data", "words"),
    [
        ("jsonl", None, '[{"prompt": "a"}]', "JSONL: it does not have one JSON object on each"),
        ("jsonl", None, '[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "JSONL: it does not have"),
        ("jsonl", TEMPLATE, "id,text\n1,a\n", "JSONL: it does not have"),
        ("json", TEMPLATE, "id,text\n1,a\n", "JSON: it starts with neither"),
        ("csv", TEMPLATE, '{"text": "a"}\n', "CSV: it has no column 'text'"),
        ("tsv", TEMPLATE, "id,text\n1,a\n", "TSV: it has no column 'text', only 'id,text'"),
        ("csv", None, LINES, "CSV: a table needs --template"),
    ],
)
def test_a_file_of_another_format_is_refused(input_format, template, data, words):
    with pytest.raises(InputError, match=f"Cannot read input as {words}"):
        read(data, template=template, input_format=input_format)


def test_options_without_a_format_are_stored_as_earlier_releases_store_them():
    assert "input_format" not in JobOptions().model_dump_json()


def test_a_job_does_not_store_its_format_but_its_id_is_tied_to_it(misnamed):
    client = Client("store")
    options = JobOptions(model="echo", template=TEMPLATE, input_format="csv")
    assert client.status(client.submit(misnamed, id="a", options=options)).request_counts.total == 2
    assert "input_format" not in json.loads(Path("store/jobs/a/job.json").read_text())["options"]
    assert client.submit(misnamed, id="a", options=options) == "a"
    with pytest.raises(JobConflict):
        client.submit(misnamed, id="a", options=options.model_copy(update={"input_format": "tsv"}))


def test_a_schedule_keeps_its_format(misnamed):
    client = Client("store")
    options = JobOptions(model="echo", template=TEMPLATE, input_format="csv")
    editing.add(client.store, editing.draft("n", "0 2 * * *", "UTC", misnamed, False), options)
    counts = client.status(firing.run_now(client, "n")).request_counts
    assert (counts.total, counts.failed) == (2, 0)


@pytest.mark.parametrize(
    "words", [["submit"], ["validate"], ["schedule", "add", "n", "--cron", "0 2 * * *"]]
)
def test_each_command_takes_the_format(misnamed, words, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", "store")
    with pytest.raises(InputRefused, match=r"Cannot read rows\.json as JSONL"):
        command(*words, misnamed, "--model", "echo", "--input-format", "jsonl")


def test_run_resumes_only_under_the_same_format(misnamed):
    Path(misnamed).write_text("text\na,b\nc\n")

    def run(input_format):
        options = ["--model", "echo", "--template", TEMPLATE, "--input-format", input_format]
        cli("run", misnamed, "--out", "out", *options)
        return json.loads(Path("out/manifest.json").read_text())["id"], folder_records("out")

    first, records = run("csv")
    assert codes(records) == {1: "invalid_request"}
    second, records = run("tsv")
    assert second != first and codes(records) == {}
    assert run("tsv")[0] == second
