import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmill.jobs import Client
from batchmill.jobs.inbox import INBOX, backlog
from batchmill.jobs.state import catalog
from batchmill.jobs.tick import Tick
from testkit.fleet import codes, prompts, write_jsonl
from testkit.services import eventually


def push(fleet, *messages):
    for message in messages:
        fleet.redis.client.lpush(INBOX, json.dumps(message) if type(message) is dict else message)


def test_a_worker_takes_a_job_from_plain_json(fleet):
    lines = "".join(json.dumps(request) + "\n" for request in prompts(3))
    address = fleet.s3.put(f"{fleet.store}-inputs/a.jsonl", lines.encode())
    stored = {"id": "stored", "input": address, "model": "other", "shard_size": 2}
    stored |= {"quantize": "fp8", "kv_dtype": "int8"}
    inline = {"id": "inline", "requests": [*prompts(2), 5], "metadata": {"team": "a"}}
    push(fleet, stored, b"\xff", inline, stored)
    assert fleet.worker("--exit-when-idle", 0).wait(120) == 0

    assert [record["response"]["body"]["model"] for record in fleet.finish("stored")] == [
        "other"
    ] * 3
    (origin,) = fleet.client.status("stored").provenance
    assert (origin.quantization, origin.kv_dtype) == ("fp8", "int8")
    assert codes(fleet.finish("inline")) == {3: "invalid_request"}
    assert fleet.client.status("inline").metadata == {"team": "a"}
    assert len(list(fleet.client.jobs())) == 2
    assert "not valid JSON" in fleet.cli("list").stdout


def test_each_malformed_message_is_set_aside_with_its_reason(fleet, tmp_path):
    own_file, requests = str(write_jsonl(tmp_path / "own.jsonl", prompts(1))), prompts(1)
    fleet.submit(prompts(2), id="taken")
    cases = [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({"id": "a"}, "either 'input' or 'requests'"),
        ({"id": "a", "input": own_file}, "s3://"),
        ({"id": "a", "input": f"file://{own_file}"}, "s3://"),
        ({"id": "a", "input": "-"}, "s3://"),
        ({"id": "a", "requests": own_file}, "must be a list"),
        ({"id": "a", "requests": []}, "empty"),
        ({"id": "a", "input": f"{fleet.store}-absent"}, "does not exist"),
        ({"id": "a", "input": "s3://absent/a.jsonl"}, "does not exist"),
        ({"id": "../a", "requests": requests}, "not a valid job id"),
        ({"id": "\ud800", "requests": requests}, "not a valid job id"),
        ({"id": ["a"], "requests": requests}, "must be a string"),
        ({"id": "a", "requests": requests, "queue": "a/b"}, "queue"),
        ({"id": "a", "requests": requests, "quantize": "int3"}, "quantize"),
        ({"id": "a", "requests": requests, "webhook_url": "x"}, "no such option"),
        ({"id": "a", "requests": requests, "cls": "x"}, "no such option"),
        ({"id": "taken", "requests": requests}, "exists already"),
    ]
    for message, reason in cases:
        push(fleet, message)
        assert not Tick(fleet.client).run().troubles
        assert reason in next(fleet.client.rejections()).reason

    assert len(list(fleet.client.rejections())) == len(cases)
    assert [job.id for job in fleet.client.jobs()] == ["taken"]
    assert backlog(fleet.client.queues) == 0


def test_an_at_sign_in_a_message_reads_no_file(fleet, tmp_path):
    (tmp_path / "secret").write_text("confidential")
    at = f"@{tmp_path}/secret"
    push(
        fleet,
        {
            "id": "a",
            "requests": [{"x": 1}],
            "model": "m",
            "template": at + "{{ x }}",
            "set": {"stop": at},
        },
    )
    Tick(fleet.client).run()

    shard = fleet.client.store.get(catalog.load(fleet.client.store, "a").shard_key(0)).data
    assert (shard.count(at.encode()), b"confidential" in shard) == (2, False)


def test_two_tickers_make_one_job_of_each_message(fleet):
    push(fleet, *[{"requests": prompts(1)}] * 6)
    with ThreadPoolExecutor(2) as pool:
        ticks = list(pool.map(lambda _: Tick(fleet.client).run(), range(2)))
    assert sum(tick.counts["messages"] for tick in ticks) == len(list(fleet.client.jobs())) == 6


@pytest.mark.parametrize("fault", ["outage", "kill"])
def test_a_message_outlives_a_failed_intake(fleet, monkeypatch, fault):
    push(fleet, {"id": "a", "requests": prompts(2)})
    if fault == "outage":
        monkeypatch.setenv("AWS_ENDPOINT_URL", fleet.proxy.url)
        monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.5")
        fleet.proxy.rule = lambda _: "drop"
        Tick(Client(redis=fleet.redis.url)).drain_inbox()
    else:
        fleet.proxy.rule = lambda call: "/shards/" in call.path and (ticker.kill() or "drop")
        ticker = fleet.start("tick")
        assert ticker.wait(120) < 0
    assert list(fleet.client.jobs()) == []

    eventually(lambda: Tick(fleet.client).run().counts["messages"])
    assert fleet.client.status("a").request_counts.total == 2
    assert list(fleet.client.rejections()) == []
