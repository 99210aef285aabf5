"""The CLI as a user meets it, over the trivial model server."""

import csv
import json
import os
import pty
import signal
import subprocess

import pytest

from batchmill.jobs import Client
from testkit import echo
from testkit.fleet import DATE, cli, codes, essence, folder_records, prompts, quiet_run, write_jsonl
from testkit.services import eventually, free_port


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    monkeypatch.setenv("BATCHMILL_CHECKPOINT_SECONDS", "0.2")


def run(*options):
    return cli("run", "input.jsonl", "--out", "out", "--date", DATE, *options)


def checkpointed():
    return sum(job.request_counts.completed for job in Client("out/.batchmill").jobs())


def test_run_gives_every_line_a_record_and_sums_up(tmp_path):
    as_json = {"model": "echo", "prompt": "!long", "response_format": {"type": "json_object"}}
    write_jsonl("input.jsonl", [*prompts(2), "{", "", {"model": "echo", "promt": "x"}, as_json])
    done = run("--metadata", "team=a=b")

    assert (done.returncode, done.stdout) == (3, "")
    assert codes(folder_records("out")) == {3: "invalid_json", 5: "invalid_request"}
    assert "3 of 5 lines succeeded" in done.stderr
    assert "1 JSON answers were cut short" in done.stderr
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["format"], manifest["metadata"]) == (1, {"team": "a=b"})
    assert manifest["finish_reasons"] == {"length": 1, "stop": 2}


def test_run_again_reuses_results_unless_something_changed(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "weights").write_text("1")
    write_jsonl("input.jsonl", prompts(3, model="model"))

    def ids_after(*options):
        assert run(*options).returncode == 0
        return folder_records("out")[0]["id"]

    first = ids_after()
    (tmp_path / "out/output.jsonl").write_text("edited")
    assert ids_after("--threads", "1") == first
    seeded = ids_after("--seed", "1")
    (model / "weights").write_text("22")
    reweighted = ids_after("--seed", "1")
    write_jsonl("input.jsonl", prompts(2, model="model"))
    assert len({first, seeded, reweighted, ids_after("--seed", "1")}) == 4
    assert len(folder_records("out")) == 2
    assert len(list((tmp_path / "out/.batchmill/jobs").iterdir())) == 1


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.killpg, signal.SIGKILL, -signal.SIGKILL),
        (os.kill, signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_an_interrupted_run_resumes(tmp_path, send, number, status):
    requests = prompts(50, special={50: "!gate end"})
    write_jsonl("input.jsonl", requests)
    command = [*echo.COMMAND, "run", "input.jsonl", "--out", "out", "--date", DATE]
    with subprocess.Popen(command, process_group=0, stderr=subprocess.PIPE, text=True) as first:
        eventually(lambda: checkpointed() == 49)
        store = Client("out/.batchmill")
        kept = list(store.results(next(store.jobs()).id, partial=True))
        send(first.pid, number)
        assert "Traceback" not in first.stderr.read()
    assert first.returncode == status

    (tmp_path / "end").touch()
    assert run().returncode == 0
    assert folder_records("out")[:49] == kept
    assert essence(folder_records("out")) == quiet_run(requests, tmp_path / "quiet")


def test_run_needs_no_stderr():
    write_jsonl("input.jsonl", prompts(3))
    closing_stderr = ("sh", "-c", 'exec "$@" 2>&-', "sh", *echo.COMMAND)
    for _ in range(2):  # the second time, its runner is sent away without work
        done = cli("run", "input.jsonl", "--out", "out", command=closing_stderr)
        assert (done.returncode, done.stdout, len(folder_records("out"))) == (0, "", 3)


def test_run_outlives_requests_that_kill_its_runner_or_meet_a_bug():
    write_jsonl("input.jsonl", prompts(4, special={2: "!bug", 3: "!kill"}))
    assert run().returncode == 3
    assert codes(folder_records("out")) == {2: "engine_crashed", 3: "engine_crashed"}


def test_an_answer_that_json_cannot_hold_fails_alone():
    write_jsonl("input.jsonl", prompts(3, special={2: "!garbled"}))
    assert run().returncode == 3
    assert codes(folder_records("out")) == {2: "engine_crashed"}


@pytest.mark.parametrize("name", ["output.jsonl", "link.jsonl", "-"])
def test_run_never_replaces_its_own_input(tmp_path, name):
    path = tmp_path / "output.jsonl"
    write_jsonl(path, prompts(1))
    (tmp_path / "link.jsonl").symlink_to(path)
    before = path.read_bytes()
    with path.open() as stdin:
        command = [*echo.COMMAND, "run", name, "--out", "."]
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert (done.returncode, path.read_bytes()) == (2, before)
    assert "would replace output.jsonl" in done.stderr


@pytest.mark.parametrize("command", ["run --out out", "submit --wait --store s"])
def test_when_no_line_succeeds_the_first_failure_is_shown(command):
    write_jsonl("input.jsonl", [{"prompt": "No model is named."}])
    done = cli(*command.split(), "input.jsonl")
    assert done.returncode == 3
    assert done.stderr.splitlines()[-2].startswith("Line 1: ")
    assert "--model" in done.stderr


def test_run_says_why_it_cannot_go_on_and_resumes_when_it_can(tmp_path):
    write_jsonl("input.jsonl", prompts(100))
    (tmp_path / "down").touch()
    done = run()
    assert done.returncode == 1
    assert done.stderr.endswith(
        "The model hub cannot be reached. The same command resumes the job.\n"
    )
    (tmp_path / "down").unlink()
    assert run().returncode == 0


def test_a_missing_model_fails_the_job_and_each_of_its_lines():
    write_jsonl("input.jsonl", prompts(2))
    done = run("--model", "missing")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "There is no model 'missing'.")
    assert codes(folder_records("out")) == {1: "model_not_found", 2: "model_not_found"}


def test_a_terminal_gets_a_bar_with_lines_failures_speed_and_time_left(monkeypatch):
    write_jsonl("input.jsonl", [*prompts(210), "{"])
    monkeypatch.setenv("ECHO_RATE", "30")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen, terminal = pty.openpty()
    with subprocess.Popen([*echo.COMMAND, "run", "input.jsonl", "--out", "out"], stderr=terminal):
        shown = b""
        while b"The results are in" not in shown:
            shown += os.read(screen, 4096)
    assert all(
        text.encode() in shown for text in ("━", "/211 lines, 1 failed,", "tokens/s", " left")
    )


def test_a_table_goes_in_and_out_through_a_folder_store_with_no_redis(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", "store")
    table = ["--model", "echo", "--template", "Sum up: {{ text }}", "--id-column", "key"]
    done = cli("submit", "-", "--id", "rows", *table, input="key,text\nx,one\ny,two\n")
    assert (done.returncode, done.stdout) == (0, "rows\n")
    assert "No worker" in cli("status", "rows").stdout

    assert cli("worker", "--exit-when-idle", 0).returncode == cli("wait", "rows").returncode == 0
    assert json.loads(cli("status", "rows", "--json").stdout)["request_counts"]["completed"] == 2
    assert [job["id"] for job in json.loads(cli("list", "--json").stdout)] == ["rows"]
    assert cli("results", "rows", "--out", "out", "--format", "csv").returncode == 0
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as rows:
        assert [row["custom_id"] for row in csv.DictReader(rows)] == ["x", "y"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("run absent.jsonl --out out", 1, "'absent.jsonl' does not exist"),
        ("run input.jsonl --out input.jsonl", 1, "Cannot write to input.jsonl"),
        ("run input.jsonl --out s3://bucket/results", 2, "a folder on this machine"),
        ("run . --out out", 2, "--out must lie outside ."),
        ("run ~old.jsonl --out out", 1, "'~old.jsonl' does not exist"),
        ("submit input.jsonl", 2, "BATCHMILL_STORE"),
        ("submit input.jsonl --store s --expires-in soon", 2, "30m"),
        ("submit input.jsonl --store s --quantize int3", 2, "int8"),
        ("validate input.jsonl --kv-dtype fp8", 2, "int8"),
        ("run input.jsonl --out o --max-sequences 9 --max-batch-tokens 8", 2, "a token of every"),
        (
            "submit input.jsonl --store s --redis redis://:hunter2@127.0.0.1:{port}",
            1,
            "Redis at 127",
        ),
        ("worker --store s --redis redis://127.0.0.1:{port}", 1, "Redis at 127"),
        ("worker --store s --lease-seconds 0", 2, "BATCHMILL_LEASE_SECONDS"),
        ("status absent --store s", 1, "no job 'absent'"),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, status, cause):
    write_jsonl("input.jsonl", prompts(1))
    done = cli(*arguments.format(port=free_port()).split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("--help", {"pydantic"}),
        ("status absent --store s", {"batchmill.jobs.endpoints", "jinja2", "jsonschema"}),
        ("run input.jsonl --out out", set()),
    ],
)
def test_commands_import_only_what_they_use(arguments, unwanted, monkeypatch):
    write_jsonl("input.jsonl", prompts(1))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.split("|")[-1].strip() for line in cli(*arguments.split()).stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "boto3", "celery", "redis", "rich", "fastapi", *unwanted})
