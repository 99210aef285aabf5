"""What `doctor` finds in services that lack something."""

import json

import pytest

from batchmill.jobs import BatchmillError, Client
from batchmill.jobs.doctor.report import examine
from batchmill.jobs.inbox import INBOX
from batchmill.jobs.settings import Settings
from batchmill.jobs.tick import Tick
from testkit.fleet import prompts
from testkit.proxy import Refusal, Without, s3_proxy
from testkit.services import eventually, free_port, redis_server

UNKNOWN = Refusal(501, "NotImplemented", "This server lacks it")


def complaints(service):
    return {it["name"]: it["detail"] for it in service["operations"] if it["detail"] != "ok"}


@pytest.fixture
def proxy(s3, s3_store, monkeypatch):
    with s3_proxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


def test_seaweedfs_has_every_operation(s3, s3_store):
    found = examine(Settings.load())
    assert (found["ok"], complaints(found["services"][0])) == (True, {})
    assert s3.keys(s3_store) == ["store.json"]


def test_each_operation_that_a_server_lacks_fails_by_name(s3, s3_store, proxy):
    def rule(call):
        if any(word in call.path for word in ("?delete", "start-after=", "partNumber=3")):
            return UNKNOWN
        if call.path.endswith(("created", "replaced")):
            return "unconditional"
        return Without("Range") if "Range" in call.headers else None

    proxy.rule = rule
    found = examine(Settings.load())
    details = complaints(found["services"][0])
    assert (found["ok"], found["services"][0]["ok"]) == (False, False)
    assert details.pop("conditional create").startswith("FAILED: 4 of 4 rivals won")
    assert details.pop("conditional replace").startswith("FAILED: 4 of 4 rivals won")
    assert details.pop("ranged read") == "FAILED: A ranged read gives other bytes."
    assert set(details) == {"listing from a key", "multipart upload", "batch delete"}
    assert all("This server lacks it" in detail for detail in details.values())
    assert s3.keys(s3_store) == ["store.json"]


def test_conditions_that_a_job_can_do_without_give_warnings(proxy):
    def rule(call):
        completes = call.method == "POST" and "uploadId" in call.path
        return "unconditional" if completes or call.path.endswith("missing") else None

    proxy.rule = rule
    found = examine(Settings.load())
    details = complaints(found["services"][0])
    assert (found["ok"], set(details)) == (True, {"replace of a missing key", "multipart upload"})
    assert all(detail.startswith("warning: If-") for detail in details.values())


def assert_refused(url, reason, store):
    found = examine(Settings.load(redis=url))
    assert (found["ok"], reason in found["services"][1]["detail"]) == (False, True)
    with pytest.raises(BatchmillError, match=reason):
        Client(store, url).submit(prompts(1))


def test_redis_cluster_is_refused_by_name(tmp_path):
    options = "--cluster-config-file", tmp_path / "nodes", "--cluster-port", str(free_port())
    with redis_server("--cluster-enabled", "yes", *options) as server:
        assert_refused(server.url, "Redis Cluster is not supported", tmp_path)
        server.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: server.client.cluster("INFO")["cluster_state"] == "ok")
        assert_refused(server.url, "Redis Cluster is not supported", tmp_path)
        server.client.lpush(INBOX, json.dumps({"requests": prompts(1)}))
        assert "Redis Cluster" in Tick(Client(tmp_path, server.url)).run().troubles[0]


def test_a_sentinel_is_refused_by_name(tmp_path):
    (tmp_path / "sentinel.conf").touch()
    with redis_server(sentinel=tmp_path / "sentinel.conf") as server:
        for url in (server.url, server.url.replace("redis://", "sentinel://")):
            assert_refused(url, "Sentinel is not supported", tmp_path)


def test_a_replica_and_a_wrong_option_are_refused(redis, tmp_path):
    with redis_server("--replicaof", "127.0.0.1", str(redis.port)) as replica:
        assert_refused(replica.url, "read only replica", tmp_path)
    assert_refused(f"{redis.url}?visibility_timeout=9", "visibility_timeout", tmp_path)


def test_each_command_that_redis_forbids_fails_by_name(redis):
    redis.client.execute_command("ACL SETUSER default -eval -publish")
    found = examine(Settings.load(redis=redis.url))
    details = complaints(found["services"][1])
    assert (found["ok"], set(details)) == (False, {"script on two keys", "publish and subscribe"})
    assert "'eval'" in details["script on two keys"]
    assert redis.client.keys() == []


def test_a_failing_webhook_shows_until_its_event_arrives(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.1")
    receiver.answer = lambda event: 400
    client = Client(tmp_path)
    client.cancel(client.submit(prompts(1)))
    Tick(client).run()
    found = eventually(lambda: (it := examine(client.settings))["webhook"]["ok"] is False and it)
    assert found["ok"] is False
    assert "The webhook is failing (status 400), and 1 event waits." in found["webhook"]["detail"]

    receiver.answer = lambda event: 204
    eventually(lambda: Tick(client).run() and not any(client.store.entries("outbox/")))
    assert examine(client.settings)["ok"]


def test_damage_fails_and_a_later_format_only_shows(tmp_path):
    client = Client(tmp_path)
    client.submit(prompts(1), id="later")
    client.store.put("jobs/later/job.json", b'{"format": 99}')
    found = examine(client.settings)
    assert (found["ok"], [it["is_newer"] for it in found["damage"]]) == (True, [True])

    client.submit(prompts(1), id="cut")
    (shard,) = tmp_path.glob("jobs/cut/work/*/shards/*")
    shard.write_bytes(shard.read_bytes()[:-9])
    found = examine(client.settings)
    assert (found["ok"], {it["name"] for it in found["damage"]}) == (False, {"later", "cut"})
