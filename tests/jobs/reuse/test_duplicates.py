"""Identical requests are computed once, and each gets its own record exactly once."""

from collections import Counter
from pathlib import Path

import pytest

from batchmill.jobs.reuse.repeats import RepeatFinder
from batchmill.jobs.state import catalog
from batchmill.jobs.state.lease import Lease
from batchmill.jobs.submit import sharding
from batchmill.worker.errors import ModelUnavailable
from batchmill.worker.runner import copying, runner
from testkit.counting import CountingServer, greedy, records_of, runner_for, submit, work
from testkit.fleet import codes


@pytest.fixture(autouse=True)
def small_sections(monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 8)


def check_copies(client, job, prompts):
    """Lines have the same text exactly where they have the same prompt, and ids of their own."""
    results = [it for it in records_of(client, job) if not it["error"]]
    bodies = [it["response"]["body"] for it in results]
    texts = [it["choices"][0]["text"] for it in bodies]
    asked = [prompts[it["line"] - 1] for it in results]
    assert len(set(zip(asked, texts, strict=True))) == len(set(asked)) == len(set(texts))
    assert len({it["id"] for it in bodies}) == len(results)
    assert all(it["custom_id"] == f"line-{it['line']}" for it in results)


@pytest.mark.parametrize("room", [1, 512], ids=["one after another", "all at once"])
def test_each_is_computed_once_across_shards_and_sections(client, monkeypatch, room):
    monkeypatch.setenv("ECHO_ROOM", str(room))
    prompts = [f"p{n * n % 11}" for n in range(40)]
    job = submit(client, greedy(*prompts), shard_size=2)
    assert work(client) == sorted(set(prompts))
    check_copies(client, job, prompts)
    manifest = client.status(job)
    assert (manifest.request_counts.completed, manifest.deduplicated, manifest.reused) == (
        40,
        34,
        0,
    )
    assert (manifest.usage.completion_tokens, manifest.usage.copied_completion_tokens) == (80, 68)


def test_only_requests_that_must_agree_share_an_answer(client):
    lines = [
        *[{"prompt": "drawn", "model": "echo"}] * 2,
        *[{"prompt": "seeded", "model": "echo", "seed": seed} for seed in (1, 1, 2)],
        *[{"prompt": "models", "model": model, "temperature": 0} for model in ("echo", "other")],
        *[{"prompt": "users", "model": "echo", "temperature": 0, "user": it} for it in "ab"],
    ]
    submit(client, lines, model=None)
    assert Counter(work(client)) == {"drawn": 2, "seeded": 2, "models": 2, "users": 1}


def test_within_a_section_they_share_a_shard_so_that_no_second_worker_runs_them(client):
    job = catalog.load(client.store, submit(client, greedy(*"abcabcab"), shard_size=2))
    leases = [Lease.claim(client.store, job, shard, "test", 60) for shard in range(len(job.shards))]
    shards = [[line.number for line in lease.unrecorded_lines()] for lease in leases]
    assert shards == [[1, 4, 7, 2, 5, 8], [3, 6]]


def test_a_failure_is_not_copied(client):
    prompts = ["!fail engine_crashed", "a", "!garbled"] * 4
    job = submit(client, greedy(*prompts))
    assert Counter(work(client)) == {"!fail engine_crashed": 4, "a": 1, "!garbled": 4}
    assert len(codes(records_of(client, job))) == 8


@pytest.mark.parametrize("event", ["stop", "cancel", "lost lease", "dead engine"])
def test_lines_that_wait_for_a_copy_outlast_the_line_that_runs(client, event):
    prompts = ["a", "!gate open"] * 10
    client.settings = client.settings.model_copy(update={"lease_seconds": 0.2})
    job, server = submit(client, greedy(*prompts)), CountingServer()
    worker, context = runner_for(client, server)
    poll = server.poll

    def interfere(timeout):
        waiting = sum(leased.duplicates for leased in worker.claimer.shards)
        if (waiting, client.status(job).request_counts.completed) != (9, 10):
            return poll(0.01)
        server.poll = poll
        if event == "stop":
            context.stop()
        elif event == "cancel":
            client.cancel(job)
        else:
            Path("open").touch()
            if event == "dead engine":
                server.close()
                raise ModelUnavailable("The engine is gone.")
            worker._running.shards().pop().hand_back()
        return []

    server.poll = interfere
    while not (context.stopping or client.status(job).is_finished):
        worker.drain()
    assert server.poll == poll
    Path("open").touch()
    if event == "cancel":
        assert codes(records_of(client, job)) == dict.fromkeys(range(2, 21, 2), "batch_cancelled")
        job = client.retry(job)
    assert work(client) == (["!gate open"] if event in ("stop", "cancel") else [])
    assert not codes(records_of(client, job))
    check_copies(client, job, prompts)
    assert client.status(job).deduplicated == 18


def test_a_job_is_taken_when_its_repeats_cannot_be_counted(client, monkeypatch):
    add = RepeatFinder.add
    monkeypatch.setattr(RepeatFinder, "add", lambda it, digests: it.db.close() or add(it, digests))
    job = submit(client, greedy(*"aba"))
    work(client)
    check_copies(client, job, "aba")


def test_copies_wait_for_checkpoints_rather_than_fill_memory(client, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 100)
    monkeypatch.setattr(runner, "MAX_UNSTORED_BYTES", 5000)
    sizes, add_records = [], Lease.add_records

    def measure(lease, records, counts):
        sizes.append(sum(len(record.text) for record in records))
        add_records(lease, records, counts)

    monkeypatch.setattr(Lease, "add_records", measure)
    submit(client, greedy(*"a" * 100))
    assert work(client) == ["a"]
    assert max(sizes) < 6000 and sum(sizes) > 30_000


@pytest.mark.parametrize("trouble", ["no room", "damaged list", "failing disk"])
def test_answers_that_cannot_be_remembered_are_computed_again(client, monkeypatch, trouble):
    monkeypatch.setenv("ECHO_ROOM", "1")
    prompts = [*"ab" * 3]
    job = submit(client, greedy(*prompts))
    if trouble == "no room":
        monkeypatch.setattr(copying, "MAX_REMEMBERED_BYTES", 0)
    elif trouble == "damaged list":
        client.store.put(catalog.load(client.store, job).repeats_key, b"damaged")
    else:
        text = copying._Remembered.text
        monkeypatch.setattr(
            copying._Remembered, "text", lambda it, key: it.db.close() or text(it, key)
        )
    assert work(client) == sorted(prompts)
    check_copies(client, job, prompts)
