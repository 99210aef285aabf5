"""The store refuses some calls, or charges for them."""

import threading
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from batchmill.jobs import Client, JobNotFound
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.errors import StoreError
from batchmill.jobs.state import catalog
from batchmill.jobs.tick import Tick
from batchmill.worker.entrypoints import fleet
from testkit.damaging import work
from testkit.fleet import prompts
from testkit.webhooks import hooked, receiver  # noqa: F401


def refuse(patch, store, operation, within=""):
    allowed = getattr(store, operation)

    def call(key, *rest):
        if within in key:
            raise StoreError(f"The store refuses {operation}.")
        return allowed(key, *rest)

    patch.setattr(store, operation, call)


def keys(client, within):
    return [entry.key for entry in client.store.entries("") if within in entry.key]


def test_a_failed_clean_up_leaves_no_job_active_and_is_done_later(hooked):  # noqa: F811
    client = hooked.client
    kept, deleted = client.submit(prompts(3)), client.submit(prompts(3))
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch, client.store, "delete_folder")
        work(client)
        client.delete(deleted)
        assert not any(Tick(client).run().troubles for _ in range(3))
        assert not list(catalog.active(client.store))
        assert [job.id for job in client.jobs()] == [kept]
        assert {(it.kind, it.name) for it in find_damage(client.store)} == {
            ("clean-up", kept),
            ("clean-up", deleted),
        }
    assert sorted(event["data"]["id"] for event in hooked.events) == sorted([kept, deleted])
    with pytest.raises(JobNotFound):
        client.status(deleted)

    Tick(client).run()
    assert keys(client, "/records/") == keys(client, deleted) == keys(client, "leftovers") == []
    assert len(list(client.results(kept))) == 3


def test_an_index_entry_that_cannot_be_deleted_repeats_no_webhook(hooked):  # noqa: F811
    client = hooked.client
    client.submit(prompts(3))
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch, client.store, "delete", "index/active/")
        work(client)
        assert all(Tick(client).run().troubles for _ in range(3))
    Tick(client).run()
    assert (len(hooked.events), keys(client, "index/active/")) == (1, [])


@pytest.mark.parametrize("error", [StoreError("Permission denied."), KeyError("a bug")])
def test_a_job_that_cannot_be_read_holds_up_no_other(tmp_path, monkeypatch, error):
    client = Client(tmp_path / "store")
    unreadable, other = client.submit(prompts(3)), client.submit(prompts(3))
    get = client.store.get

    def get_unless_unreadable(key):
        if unreadable in key:
            raise error
        return get(key)

    monkeypatch.setattr(client.store, "get", get_unless_unreadable)
    work(client, until=lambda: client.status(other).is_finished)
    assert len(Tick(client).run().troubles) == 1


def test_an_idle_worker_without_redis_lists_s3_ever_less_often(tmp_path, monkeypatch):
    """Each of the worker's looks at the clock takes half a second of its time."""
    client = Client(tmp_path / "store")
    client.store.address = "s3://a-folder-that-charges"
    clock, looks, entries = SimpleNamespace(now=0.0), [], client.store.entries

    def monotonic():
        clock.now += 0.5 * (threading.current_thread() is threading.main_thread())
        return clock.now

    def count_and_list(folder, *after):
        if folder == "index/active/default/":
            looks.append(clock.now)
        return entries(folder, *after)

    monkeypatch.setattr(fleet, "time", SimpleNamespace(monotonic=monotonic, time=time.time))
    monkeypatch.setattr(fleet, "_WAKE_SECONDS", 0)
    monkeypatch.setattr(client.store, "entries", count_and_list)
    work(client, until=lambda: clock.now > 600)
    pauses = [later - earlier for earlier, later in pairwise(looks)]
    assert pauses[0] < 4
    assert 15 <= pauses[-1] < 18
