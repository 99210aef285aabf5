"""How a job's end reaches those who wait for it, and what a small job costs the store."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmill.jobs import Client
from batchmill.jobs.results import waiting
from batchmill.jobs.store import open_store
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.services import eventually


@pytest.fixture
def waiter(tmp_path, redis):
    """A client, a job, and the future of a wait for it that has had its first look."""
    client, looked = Client(tmp_path / "store", redis.url), threading.Event()
    job = client.submit(prompts(2))

    def start():
        future = pool.submit(client.wait, job, timeout=90, on_progress=lambda _: looked.set())
        assert looked.wait(60)
        return client, job, future

    with ThreadPoolExecutor() as pool:
        yield start


@pytest.mark.parametrize(
    ("end", "status"), [(answer_all, "completed"), (Client.cancel, "cancelled")]
)
def test_redis_ends_a_wait_without_a_poll(waiter, monkeypatch, end, status):
    monkeypatch.setattr(waiting, "_SLOWEST_POLL_SECONDS", 1000)
    client, job, future = waiter()
    end(client, job)
    assert future.result(30).status == status


@pytest.mark.parametrize("is_dead", [False, True])
def test_a_wait_ends_though_redis_says_nothing(waiter, redis, is_dead):
    client, job, future = waiter()
    if is_dead:
        redis.kill()
    answer_all(Client(client.store.address), job)
    assert future.result(30).status == "completed"


def test_a_timeout_is_kept_while_it_listens_to_redis(tmp_path, redis, monkeypatch):
    monkeypatch.setattr(waiting, "_SLOWEST_POLL_SECONDS", 1000)
    client = Client(tmp_path / "store", redis.url)
    with pytest.raises(TimeoutError):
        client.wait(client.submit(prompts(1)), timeout=0.1)


def test_a_worker_does_not_read_back_the_leases_that_it_finished(fleet):
    worker = fleet.worker(BATCHMILL_LEASE_SECONDS=600, BATCHMILL_CHECKPOINT_SECONDS=600)
    worker.await_event("worker_started")
    eventually(lambda: any("expiring" in it.path for it in fleet.proxy.calls), what="a tick")
    job = fleet.submit(prompts(40, special=dict.fromkeys(range(41), "!gate go")), shard_size=10)
    eventually(lambda: len(worker.events("shard_claimed")) == 4)
    fleet.open_gate("go")
    assert len(fleet.finish(job)) == 40
    calls = Counter((it.kind, it.path.split("/")[-2]) for it in fleet.proxy.calls if job in it.path)
    assert (calls["GET", "shards"], calls["PUT", "leases"], calls["GET", "records"]) == (4, 8, 4)
    assert calls["GET", "leases"] == 0


def test_a_write_does_not_ask_leave_to_send_its_body(s3_store):
    store, sent = open_store(s3_store), []
    events = store._bucket._client.meta.events
    events.register("before-send.s3", lambda request, **_: sent.append(request.headers))
    store.put("key", b"data")
    assert ("Expect" in sent[0], store.get("key").data) == (False, b"data")
