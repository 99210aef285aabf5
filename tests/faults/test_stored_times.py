"""A process with a wrong clock, or one that has died, leaves nothing that others wait for."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.schedules import registry
from batchmill.jobs.state import catalog
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.tick import Tick
from testkit.crashes import Crash
from testkit.damaging import work
from testkit.evaluating import command, submit, write_suite
from testkit.fleet import DATE, check_answers, codes, prompts, write_jsonl
from testkit.handwork import answer, claim
from testkit.services import eventually

HOUR = 3600


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.5")
    return Client()


@contextmanager
def clock_ahead(seconds):
    real = time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + seconds)
        yield


@contextmanager
def dying_in(target):
    def die(*_, **__):
        raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(target, die)
        yield


@pytest.mark.parametrize("is_handed_back", [False, True])
def test_a_lease_dated_an_hour_ahead_runs_out(client, is_handed_back):
    job = client.submit(prompts(4), options=JobOptions(date=DATE))
    with clock_ahead(HOUR):
        lease = claim(client, job, seconds=0.2)
        if is_handed_back:
            lease.release("The hub is down.", pause=0.2)
            lease.write()
    work(client)
    check_answers(list(client.results(job)), prompts(4))


def test_a_holder_whose_clock_is_ahead_keeps_its_shard_while_it_renews(client):
    job = client.submit(prompts(4))
    with clock_ahead(HOUR):
        lease = claim(client, job, seconds=60)
    for minute, line in enumerate(lease.unrecorded_lines()):
        with clock_ahead(50 * minute):
            assert claim(client, job) is None
        with clock_ahead(HOUR + 50 * minute):
            answer(lease, [line])
    Tick(client).run()
    assert client.status(job).request_counts.completed == 4


def test_a_reader_whose_clock_is_behind_frees_no_shard_for_others(client):
    job = client.submit(prompts(4))
    claim(client, job, seconds=60)
    with clock_ahead(-HOUR):
        Tick(client).run()
    assert claim(client, job) is None


def test_an_earlier_release_s_lease_dated_an_hour_ahead_runs_out(client):
    job = client.submit(prompts(4))
    lease = {"format": 1, "holder": "old", "token": "abc", "until": time.time() + HOUR}
    key = catalog.load(client.store, job).lease_key(0)
    client.store.put(key, json.dumps(lease).encode())
    assert claim(client, job) is None
    with clock_ahead(340):
        assert claim(client, job)


LOOKS = {
    "status": lambda client, job: eventually(lambda: client.status(job).is_finished, timeout=20),
    "list": lambda client, job: eventually(lambda: next(client.jobs()).is_finished, timeout=20),
    "wait": lambda client, job: client.wait(job, timeout=20),
}


@pytest.mark.parametrize(("look", "skew"), [("status", HOUR), ("list", 0), ("wait", 0)])
def test_a_cancel_after_the_only_worker_died_ends_with_no_tick(client, look, skew):
    job = client.submit(prompts(4))
    with clock_ahead(skew):
        lease = claim(client, job, seconds=0.5)
        answer(lease, lease.unrecorded_lines()[:1])
    client.cancel(job)
    LOOKS[look](client, job)
    assert list(codes(client.results(job)).values()) == ["batch_cancelled"] * 3


def test_an_assembler_s_claim_dated_an_hour_ahead_is_taken_over(client):
    job = client.submit(prompts(2))
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    with clock_ahead(HOUR), dying_in("batchmill.jobs.store.folder.FolderStore.upload"):
        Tick(client).run()
    assert client.status(job).status == "finalizing"
    Tick(client).run()
    assert client.status(job).status == "completed"


@pytest.mark.parametrize("file_skew", [-60, HOUR])
def test_a_dead_worker_s_note_dated_an_hour_ahead_is_swept(client, file_skew):
    idle = {"model": None, "device": None, "jobs": [], "shards": 0, "lines": 0}
    then = time.time() + HOUR
    times = {"started_at": then, "seen_at": then, "until": then + 45}
    note = WorkerInfo(name="host-1-abcd", queue="default", completion_tokens=0, **idle, **times)
    client.store.put(note.key, note.encode())
    assert client.workers() == [note]  # by the store's clock, it has just been written

    os.utime(Path(client.store.address, note.key), (time.time() + file_skew,) * 2)
    assert client.workers() == []
    Tick(client).run()
    assert client.store.get(note.key) is None


def test_a_tick_whose_clock_ran_ahead_does_not_put_a_schedule_off(client, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", prompts(1))
    command("schedule", "add", "n", source, "--cron", "* * * * *")
    with clock_ahead(HOUR), dying_in("batchmill.jobs.schedules.firing.start"):
        Tick(client).run()
    assert Tick(client).run().counts["fired"] == 1  # the one that the dead tick had claimed
    assert registry.load(client.store, "n").next_at <= time.time() + 60
    with clock_ahead(60):
        assert Tick(client).run().counts["fired"] == 1


def test_an_evaluation_whose_submitter_s_clock_ran_ahead_is_taken_over(client, tmp_path):
    with clock_ahead(HOUR), dying_in("batchmill.jobs.Client.submit"):
        submit(client, write_suite(tmp_path / "suite"), "a")
    work(client)
    assert runs.report(client.store, "a").status == "completed"
