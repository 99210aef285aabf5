"""How workers share work, and what they tell their operator."""

import json
import signal
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from batchmill.jobs.broker.queues import queue_key
from testkit.fleet import codes, prompts
from testkit.running import hand_back_reason
from testkit.services import SECRET_KEY, eventually, free_port
from testkit.webhooks import receiver  # noqa: F401

STEADY = {"BATCHMILL_LEASE_SECONDS": 30}


def test_a_job_spreads_over_all_free_workers(fleet):
    workers = [fleet.worker(**STEADY) for _ in range(3)]
    eventually(lambda: len(fleet.client.workers()) == 3)
    job = fleet.submit(prompts(60, special=dict.fromkeys(range(61), "!gate go")), shard_size=10)

    eventually(lambda: [len(it.events("shard_claimed")) for it in workers] == [2, 2, 2])
    fleet.open_gate("go")
    assert len(fleet.finish(job)) == 60


@pytest.mark.long
def test_small_jobs_overtake_a_huge_one_whatever_their_model(fleet):
    huge = fleet.submit(prompts(20_000), shard_size=20)
    worker = fleet.worker(ECHO_RATE=40, ECHO_ROOM=32, **STEADY)
    fleet.await_progress(huge)
    fleet.finish(fleet.submit(prompts(3)))
    fleet.finish(fleet.submit([{"model": name, "prompt": "x"} for name in ("echo", "other")]))

    done = fleet.completed(huge)
    assert done < 10_000
    fleet.await_progress(huge, done + 40)
    assert [it["model"] for it in worker.events("model_loaded")] == ["echo", "other", "echo"]


def test_the_next_shard_is_in_the_engine_before_the_last_has_drained(receiver, fleet):  # noqa: F811
    gated = {line: f"!gate go {line}" for line in range(1, 41)}
    job = fleet.submit(prompts(40, special=gated), shard_size=10)
    port = free_port()
    worker = fleet.worker("--metrics-port", port, **STEADY)
    worker.await_event("worker_started")

    def metrics():
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
        return {(it.name, *it.labels.values()): it.value for it in samples}

    eventually(lambda: metrics()["batchmill_requests_in_flight",] == 40)
    assert metrics()["batchmill_shards_held",] == 4
    fleet.open_gate("go")
    fleet.finish(job)
    assert metrics()["batchmill_lines_total", "ok"] == 40
    assert metrics()["batchmill_tokens_total", "completion"] == 80
    assert metrics()["batchmill_model_loads_total",] == 1
    eventually(lambda: metrics()["batchmill_webhook_calls_total", "ok"])
    assert metrics()["batchmill_webhook_calls_total", "failed"] == 0


def test_a_worker_serves_only_its_own_queue_and_exits_when_that_is_idle(fleet):
    small, large = (fleet.submit(prompts(5), queue=name) for name in ("small", "large"))
    assert fleet.worker("--queue", "small", "--exit-when-idle", 0.5).wait(120) == 0

    assert fleet.client.status(small).status == "completed"
    assert fleet.completed(large) == 0
    assert fleet.redis.client.llen(queue_key("large")) == 1
    assert fleet.client.workers() == []


def test_a_worker_declines_a_job_of_a_later_format(fleet):
    future, present = fleet.submit(prompts(2)), fleet.submit(prompts(2))
    address = f"{fleet.store}/jobs/{future}/job.json"
    fleet.s3.put(address, json.dumps(json.loads(fleet.s3.get(address)) | {"format": 3}).encode())
    worker = fleet.worker("--exit-when-idle", 0)

    assert worker.wait(120) == 0
    assert {claim["job"] for claim in worker.events("shard_claimed")} == {present}
    assert "format" in worker.events("declined")[0]["message"]


def test_logs_are_json_with_ids_and_without_prompts_or_secrets(fleet):
    job = fleet.submit(
        prompts(4, special={1: "confidential", 2: "!fail out_of_memory confidential"})
    )
    fleet.redis.client.config_set("requirepass", "hunter2")
    url = fleet.redis.url.replace("//", "//:hunter2@")
    worker = fleet.worker("--exit-when-idle", 0.5, BATCHMILL_REDIS=url)
    assert worker.wait(120) == 0

    text = worker.log.read_text()
    assert len(worker.events()) == len(text.splitlines())
    assert not [word for word in ("confidential", "hunter2", SECRET_KEY) if word in text]
    failure = worker.events("request_failed")[0]
    request = fleet.finish(job)[1]["response"]["request_id"]
    assert (failure["job"], failure["shard"], failure["request"]) == (job, 0, request)


def test_a_worker_leaves_a_model_that_it_may_not_load_to_one_that_may(fleet):
    narrow = fleet.worker(BATCHMILL_MODELS="echo")
    wide = fleet.worker(BATCHMILL_MODELS="oth*", BATCHMILL_LEASE_SECONDS=600)
    eventually(lambda: len(fleet.client.workers()) == 2)
    wide.send_signal(signal.SIGSTOP)  # slow, but alive by its note
    job = fleet.submit(prompts(20, model="other"), shard_size=5)
    for _ in range(2):
        fleet.finish(fleet.submit(prompts(1)))
    assert job not in {claim["job"] for claim in narrow.events("shard_claimed")}

    wide.send_signal(signal.SIGCONT)
    narrow.terminate()
    narrow.wait(120)
    fleet.client.queues.wake("default", 1)
    assert codes(fleet.finish(job)) == {}


def test_a_model_that_no_worker_may_load_waits_a_while_for_one_that_may(fleet):
    job = fleet.submit(prompts(5, model="other"))
    narrow = fleet.worker(BATCHMILL_MODELS="echo", BATCHMILL_LEASE_SECONDS=12)
    assert "BATCHMILL_MODELS" in eventually(lambda: hand_back_reason(fleet.client, job))
    assert "BATCHMILL_MODELS" in fleet.client.status(job).waiting_reason
    narrow.kill()
    fleet.worker()
    assert codes(fleet.finish(job)) == {}
