"""Two nights against real Redis, S3, workers and engines. Only the schedule's clock is set."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.schedules import editing
from testkit.evaluating import tick
from testkit.fleet import cli
from testkit.models import tiny_model

REAL = (sys.executable, "-P", "-m", "batchmill.jobs.cli")
SUITE = """
[baseline]
run = "best"

[models.candidate]
model = "./checkpoint"

[tasks.prose]
scorer = "perplexity"
data = "prose.csv"
"""


@pytest.mark.long
def test_the_second_night_flags_a_worse_model(
    s3, s3_store, redis, receiver, clock, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATCHMILL_REDIS", redis.url)
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    client, home, model = Client(), s3.new_store(), tiny_model(tmp_path / "model")

    def night(day):
        for file in model.iterdir():
            s3.put(f"{home}/checkpoint/{file.name}", file.read_bytes())
        clock(f"01-0{day} 01:00")
        with ThreadPoolExecutor() as pool:
            assert sum(it["fired"] for it in pool.map(tick, [client, Client()])) == 1
        editing.pause(client.store, "nightly")  # the worker's clock is years ahead
        redis.client.flushall()
        worker = cli("worker", "--exit-when-idle", 0, command=REAL)
        assert worker.returncode == 0, worker.stderr
        editing.resume(client.store, "nightly")
        return json.loads(s3.get(f"{s3_store}/evaluations/nightly-2020010{day}T0100Z/report.json"))

    lines = [f"The mill ground {n} sacks on day {n * 7}." for n in range(12)]
    s3.put(f"{home}/prose.csv", "\n".join(["text", *lines]).encode())
    suite = s3.put(f"{home}/suite.toml", SUITE.encode())
    draft = editing.draft("nightly", "0 2 * * *", "Europe/Paris", suite, skip_if_running=False)
    editing.add(client.store, draft, JobOptions())
    first = night(1)
    assert (first["verdict"], receiver.events) == ("pass", [])

    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = 2 * tensors["lm_head.weight"]  # surer, and no more often right
    save_file(tensors, model / "model.safetensors")
    second = night(2)

    (comparison,) = second["comparisons"]
    assert (second["verdict"], comparison["baseline_run"]) == ("regressed", first["id"])
    assert list(comparison["flags"]) == ["model"]
    revisions = {it["models"]["candidate"]["provenance"][0]["revision"] for it in (first, second)}
    assert len(revisions) == len(list(client.jobs())) == 2
    assert [(it["type"], it["data"]["id"]) for it in receiver.events] == [
        ("evaluation.regressed", second["id"])
    ]
    assert b"regressed" in s3.get(receiver.events[0]["data"]["report"])
