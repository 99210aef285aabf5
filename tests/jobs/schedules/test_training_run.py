"""A schedule watches a training run: with real Redis, S3, a worker and engines, and by hand."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.evaluation import unfinished
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.schedules import editing, registry
from testkit.adapters import edit_adapter, plain_adapter
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import DOUBLING, command, stand_in_checkpoint, tick, write_suite
from testkit.models import tiny_model
from testkit.services import eventually

WORKER = (sys.executable, "-P", "-m", "batchmill.jobs.cli", "worker", "--threads", "1")
SUITE = """
name = "training"
baseline = { run = "best", threshold = 0.25 }

[models.candidate]
each = "run/checkpoint-*"

[tasks.prose]
scorer = "perplexity"
data = "prose.csv"
"""
JUDGED = """
[tasks.taste]
scorer = "judge"
data = "prose.csv"
limit = 3
prompt = "{{ text }}"
samples = 2
generation.max_tokens = 3
threshold = 1
judge = { model = "./base", prompt = "Is this good? {{ output }}" }
"""


def watch(client, suite):
    editing.add(
        client.store, editing.draft("watch", "0 * * * *", "UTC", suite, False), JobOptions()
    )


@pytest.mark.parametrize("has_judge", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_checkpoints_get_three_reports_and_one_alert(
    s3, s3_store, redis, receiver, clock, tmp_path, monkeypatch, has_judge
):
    monkeypatch.setenv("BATCHMILL_REDIS", redis.url)
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    client, home, base = Client(), s3.new_store(), tiny_model(tmp_path / "base")

    def upload(folder, name):
        for file in folder.iterdir():
            s3.put(f"{home}/{name}/{file.name}", file.read_bytes())

    def await_reports():
        eventually(lambda: not unfinished(client.store), timeout=300, what="the reports")

    upload(base, "base")
    adapter = edit_adapter(plain_adapter(tmp_path / "adapter", f"{home}/base"), lora_alpha=0.01)
    upload(adapter, "run/checkpoint-50")
    wrecked, tensors = (
        shutil.copytree(base, tmp_path / "wrecked"),
        load_file(base / "model.safetensors"),
    )
    save_file(
        tensors | {"lm_head.weight": 3 * tensors["lm_head.weight"]}, wrecked / "model.safetensors"
    )
    upload(wrecked, "run/checkpoint-1000")
    upload(base, "run/checkpoint-200")
    weights = (base / "model.safetensors").read_bytes()
    s3.put(f"{home}/run/checkpoint-200/model.safetensors", weights[: len(weights) // 2])
    lines = [f"The mill ground {n} sacks on day {n * 7}." for n in range(12)]
    s3.put(f"{home}/prose.csv", "\n".join(["text", *lines]).encode())
    text = SUITE + JUDGED.replace("./base", f"{home}/base") * has_judge
    watch(client, s3.put(f"{home}/suite.toml", text.encode()))

    clock("01-01 01:00")
    with ThreadPoolExecutor() as pool:
        assert sum(counts["fired"] for counts in pool.map(tick, [client, Client()])) == 2
    assert "checkpoint-200: model.safetensors is cut short" in command("schedule", "list").stdout
    editing.pause(client.store, "watch")  # the worker's clock is years ahead
    with subprocess.Popen(WORKER) as worker:
        try:
            await_reports()
            s3.put(f"{home}/run/checkpoint-200/model.safetensors", weights)
            clock("01-01 02:00")
            assert "checkpoint-200" in command("schedule", "run-now", "watch").stdout
            await_reports()
            eventually(lambda: receiver.events, what="the alert")
        finally:
            worker.terminate()
    editing.resume(client.store, "watch")
    clock("01-01 03:00")
    assert not tick(client)["fired"]

    wreck, late, first = sorted(
        (runs.report(client.store, run.id) for run in runs.recent(client.store)),
        key=lambda report: -report.checkpoint.step,
    )
    assert [(it.checkpoint.step, it.status, it.verdict) for it in (first, late, wreck)] == [
        (50, "completed", "pass"),
        (200, "completed", "pass"),
        (1000, "completed", "regressed"),
    ]
    assert {it.baseline_run for it in late.comparisons + wreck.comparisons} == {first.id}
    assert f"+{home}/base@" in first.models["candidate"].provenance[0].revision
    assert len(list(client.jobs())) == (6 if has_judge else 3)
    for item in (
        runs.find(client.store, late.id).outcomes("candidate", "taste") if has_judge else ()
    ):
        accepted = [sample.label_probabilities["yes"] > 0.5 for sample in item.samples]
        assert item.measures["pass@1"].total == sum(accepted) / 2

    (event,) = receiver.events
    assert (event["type"], event["data"]["id"]) == ("evaluation.regressed", wreck.id)
    assert b"checkpoint-1000" in s3.get(event["data"]["report"])
    (listed,) = json.loads(command("schedule", "list", "--json").stdout)
    assert [(run["id"], run["status"]) for run in listed["runs"]] == [
        (it.id, it.verdict) for it in (late, wreck, first)
    ]


@pytest.fixture
def suite(tmp_path):
    for step in (1, 2):
        stand_in_checkpoint(tmp_path / f"suite/checkpoint-{step}")
    text = DOUBLING.replace('model = "some/model"', "each = 'checkpoint-*'") + "limit = 2"
    return write_suite(tmp_path / "suite", text)


def test_a_tick_that_dies_anywhere_leaves_one_listed_run_for_each_checkpoint(
    suite, clock, tmp_path
):
    for writes in range(99):
        client = Client(tmp_path / f"store-{writes}")
        clock("01-01 00:00")
        watch(client, suite)
        clock("01-01 01:00")
        try:
            with crash_at_write(client.store, writes):
                tick(client)
            break
        except Crash:
            clock("01-01 01:30")
        tick(client)
        listed = [run.id for run in registry.load(client.store, "watch").runs]
        assert listed[::-1] == unfinished(client.store) == sorted(job.id for job in client.jobs())
        assert len(listed) == 2
    assert writes > 10


def test_run_now_prints_each_new_run_and_then_none(client, suite, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    watch(client, suite)
    assert registry.load(client.store, "watch").format == 2
    assert command("schedule", "run-now", "watch").stdout.split() == unfinished(client.store)
    again = command("schedule", "run-now", "watch")
    assert (again.exit_code, again.stdout, len(unfinished(client.store))) == (0, "", 2)
