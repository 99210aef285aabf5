"""The whole product at once: submit, Redis, Celery, the real engine and S3."""

import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from testkit.fleet import DATE, cli, codes, essence, folder_records, write_jsonl
from testkit.models import tiny_model
from testkit.services import eventually

BATCHMILL = (sys.executable, "-P", "-m", "batchmill.jobs.cli")


@pytest.mark.long
def test_a_fleet_that_loses_a_worker_gives_the_same_bits_as_run(fleet, tmp_path):
    tiny_model(tmp_path / "model")
    sampled = {"max_tokens": 24, "temperature": 0.8}
    requests = [
        {"messages": [{"role": "user", "content": f"Tell me of {n}."}], "logprobs": True, **sampled}
        if n % 2
        else {"prompt": f"{n} is", "logprobs": 2, **sampled}
        for n in range(60)
    ]
    source = write_jsonl(tmp_path / "input.jsonl", [*requests, {"prompt": "long " * 600}, "{"])
    options = ["--model", tmp_path / "model", "--quantize", "int8", "--date", DATE]
    steady = {"command": BATCHMILL, "BATCHMILL_LEASE_SECONDS": 3}

    def lose_the_last_shard(call):
        is_its_checkpoint = call.method == "PUT" and "/records/00000015-" in call.path
        return "fail" if is_its_checkpoint else None

    fleet.proxy.rule = lose_the_last_shard  # so the first worker cannot end the job
    first = fleet.worker(**steady)
    job = fleet.cli("submit", source, "--shard-size", 4, *options).stdout.strip()
    first.await_event("shard_done")
    eventually(lambda: fleet.proxy.faults["fail"])
    first.kill()
    first.wait()
    fleet.proxy.heal()
    second = fleet.worker("--threads", 1, **steady)
    records = fleet.finish(job)

    assert (15, 2) in [(it["shard"], it["attempt"]) for it in second.events("shard_claimed")]
    assert codes(records) == {61: "context_length_exceeded", 62: "invalid_json"}
    Completion.model_validate(records[0]["response"]["body"])
    ChatCompletion.model_validate(records[1]["response"]["body"])
    done = cli("run", source, "--out", tmp_path / "out", *options, command=BATCHMILL)
    assert done.returncode == 3
    assert essence(folder_records(tmp_path / "out")) == essence(records)

    # Only the real engine knows what `auto` and an absent --dtype came to.
    first_run, (origin,) = folder_records(tmp_path / "out"), fleet.client.status(job).provenance
    device = "cpu" if origin.device == "cpu" else "cuda:0"
    spelled_out = ["--device", device, "--backend", origin.backend, "--dtype", origin.dtype]
    done = cli("run", source, "--out", tmp_path / "out", *options, *spelled_out, command=BATCHMILL)
    assert (done.returncode, folder_records(tmp_path / "out")) == (3, first_run)
    assert not (tmp_path / "out/previous").exists()
