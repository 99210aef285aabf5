"""The real command, used through the official client."""

import hashlib
import json
import os
import re
import signal
import socket
import sys
from pathlib import Path

import openai
import psutil
import pytest
from openai.types import Batch, FileObject

from testkit.fleet import cli, essence, folder_records
from testkit.models import tiny_model
from testkit.services import eventually
from testkit.serving import as_process, chat_lines, in_thread

LARGE_FILE_MB = int(os.environ.get("LARGE_FILE_MB", 80))
REAL = (sys.executable, "-P", "-m", "batchmill.jobs.cli")


def ended(server, batch):
    def look():
        now = server.api.batches.retrieve(batch.id)
        return now if now.status in ("completed", "failed", "cancelled", "expired") else None

    return eventually(look, timeout=240)


def test_the_openai_client_runs_batches_on_redis_s3_and_the_real_engine(fleet, tmp_path):
    model = tmp_path / "tiny"
    tiny_model(model)
    source = tmp_path / "requests.jsonl"
    source.write_bytes(chat_lines(40, "gpt-4o-mini", {7: "word " * 600}, max_tokens=4) + b"{no\n")
    env = fleet.env | {"BATCHMILL_API_KEY": "secret", "BATCHMILL_LEASE_SECONDS": "30"}
    alias = f"gpt-4o-mini={model},quantize=int8,queue=small"

    with as_process(tmp_path, env, "--alias", alias) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret")
        with source.open("rb") as content:
            file = client.files.create(file=content, purpose="batch")
        assert client.files.wait_for_processing(file.id).status == "processed"
        order = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
        dropped = client.batches.create(input_file_id=file.id, **order)
        assert client.batches.cancel(dropped.id).status == "cancelled"
        batch = client.batches.create(input_file_id=file.id, metadata={"team": "é"}, **order)
        assert (batch.status, batch.output_file_id) == ("in_progress", None)
        assert fleet.redis.client.llen("batchmill:queue:small") > 0

        fleet.start("worker", "--queue", "small", command=REAL, BATCHMILL_LEASE_SECONDS=30)
        batch = ended(server, batch)
        assert [each.id for each in client.batches.list(limit=1)] == [batch.id, dropped.id]
        assert len(list(client.files.list(limit=1))) == 4
        output = client.files.content(batch.output_file_id).content
        failures = server.records(batch.error_file_id)
        listed = client.files.retrieve(batch.output_file_id)
        assert server.http.get("/health").json() == {"status": "ok", "store": "ok", "redis": "ok"}

    Batch.model_validate(batch.to_dict(), strict=True)
    FileObject.model_validate(listed.to_dict(), strict=True)
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"team": "é"}, str(model))
    assert batch.request_counts.to_dict() == {"total": 41, "completed": 39, "failed": 2}
    assert [record["error"]["code"] for record in failures] == [
        "context_length_exceeded",
        "invalid_json",
    ]
    answers = [json.loads(line)["response"]["body"] for line in output.splitlines()]
    usages = [openai.types.chat.ChatCompletion.model_validate(answer).usage for answer in answers]
    assert batch.usage.input_tokens == sum(usage.prompt_tokens for usage in usages)
    assert batch.usage.output_tokens == sum(usage.completion_tokens for usage in usages) > 0
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (listed.purpose, listed.bytes) == ("batch_output", len(output))
    assert output == fleet.s3.get(f"{fleet.store}/jobs/{batch.id}/output.jsonl")
    assert fleet.client.status(batch.id).provenance[0].quantization == "int8"


def test_with_worker_is_the_whole_service_and_outlives_its_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"ECHO_HUB": tmp_path, "BATCHMILL_CHECKPOINT_SECONDS": 0.1}
    env |= {"BATCHMILL_ALIASES": "gpt-4o-mini=echo@v1", "BATCHMILL_LEASE_SECONDS": 2}
    with as_process(tmp_path, env, "--with-worker") as server:
        server.process.await_event("worker_started")
        (first,) = psutil.Process(server.process.pid).children()
        first.kill()

        batch = server.create(chat_lines(5, "gpt-4o-mini", {5: "!gate never"}))
        eventually(lambda: server.api.batches.retrieve(batch.id).request_counts.completed == 4)
        assert server.api.batches.cancel(batch.id).status in ("cancelling", "cancelled")
        batch = ended(server, batch)
        assert batch.cancelling_at <= batch.cancelled_at
        (unrun,) = server.records(batch.error_file_id)
        assert (unrun["custom_id"], unrun["error"]["code"]) == ("r5", "batch_cancelled")
        answers = server.records(batch.output_file_id)

        (second,) = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 0
        assert not second.is_running()
        assert server.process.events("worker_stopped")

    (tmp_path / "same.jsonl").write_bytes(chat_lines(4, "echo@v1"))
    assert (tmp_path / "batchmill-store/jobs" / batch.id / "manifest.json").exists()
    assert cli("run", "same.jsonl", "--out", "out").returncode == 0
    assert essence(answers) == essence(folder_records(tmp_path / "out"))


def test_the_worker_does_not_outlive_a_killed_server_or_know_its_key(tmp_path):
    env = os.environ | {"BATCHMILL_STORE": tmp_path / "store", "BATCHMILL_API_KEY": "secret"}
    with as_process(tmp_path, env, "--with-worker") as server:
        server.process.await_event("worker_started")
        (worker,) = psutil.Process(server.process.pid).children()
        assert "BATCHMILL_API_KEY" not in worker.environ()
        server.process.kill()
        server.process.await_event("worker_stopped")


def test_a_large_file_passes_through_in_little_memory(s3_store, tmp_path):
    source = tmp_path / "large.jsonl"
    with source.open("wb") as file:
        while file.tell() < LARGE_FILE_MB << 20:
            file.write(b'{"model": "echo", "prompt": "%04000d"}\n' % file.tell())

    with as_process(tmp_path, os.environ) as server:

        def peak_mb():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10

        def round_trip(content):
            digest = hashlib.sha256()
            file = server.upload(content)
            with server.api.files.with_streaming_response.content(file.id) as reply:
                for block in reply.iter_bytes(1 << 20):
                    digest.update(block)
            return file, digest.digest()

        round_trip(chat_lines(1))
        small = peak_mb()
        with source.open("rb") as content:
            file, digest = round_trip(content)
            content.seek(0)
            assert digest == hashlib.file_digest(content, "sha256").digest()
        large = peak_mb()
        order = {"input_file_id": file.id, "endpoint": "/v1/completions"}
        batch = server.api.batches.create(**order, completion_window="24h")
        print(f"Peak MB: small file {small}, large file {large}, its batch {peak_mb()}")
        assert large - small < 50
        assert peak_mb() - small < 200
        assert batch.request_counts.total == file.bytes // 4032


def test_an_outage_is_a_503_that_names_no_address_and_shows_in_health(redis, tmp_path):
    with in_thread(tmp_path / "store", redis.url) as server:
        server.create(chat_lines(3))
        metrics = server.http.get("/metrics").text
        assert 'batchmill_lines_left{queue="default"} 3.0' in metrics
        assert 'requests_total{method="POST",route="/v1/batches",status="200"} 1.0' in metrics
        redis.kill()

        with pytest.raises(openai.InternalServerError) as refusal:
            server.create(chat_lines(3))
        assert (refusal.value.status_code, refusal.value.code) == (503, "queue_unavailable")
        assert str(redis.port) not in refusal.value.message
        assert len(server.api.batches.list().data) == 1
        health = server.http.get("/health")
        assert (health.status_code, health.json()["redis"]) == (503, "unavailable")
        assert server.http.get("/healthz").status_code == 200
        assert 'batchmill_up{service="redis"} 0.0' in server.http.get("/metrics").text


def test_it_does_not_start_on_a_public_address_without_a_key_or_on_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = "--store", tmp_path, "--port", taken.getsockname()[1]
        public = cli("serve", *options, "--host", "0.0.0.0")
        second = cli("serve", *options)
    assert (public.returncode, "BATCHMILL_API_KEY" in public.stderr) == (2, True)
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert "already in use" in second.stderr
