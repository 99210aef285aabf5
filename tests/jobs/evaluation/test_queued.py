"""A run needs no client once it is submitted, and ends once, whatever is cut short."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmill.jobs import Client, JobConflict
from batchmill.jobs.evaluation import unfinished
from batchmill.jobs.evaluation.execution import conclusion, queued
from batchmill.jobs.evaluation.reports import history, runs
from batchmill.jobs.store.folder import FolderStore
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import (
    DOUBLING,
    answer_job,
    doubler,
    evaluate,
    submit,
    tick,
    write_suite,
)


@pytest.fixture
def suite(tmp_path):
    return write_suite(tmp_path / "suite")


def test_a_repeated_submission_is_one_run(client, suite, tmp_path):
    assert submit(client, suite, "a") == submit(client, suite, "a") == "a"
    assert [run.status for run in runs.recent(client.store)] == ["running"]
    answer_job(client, "a", doubler())
    for _ in range(2):
        with pytest.raises(JobConflict):
            submit(client, write_suite(tmp_path / "other", "seed = 1" + DOUBLING), "a")
        tick(client)
    submit(client, suite, "a")
    assert [(run.id, run.verdict) for run in runs.recent(client.store)] == [("a", "pass")]
    assert (len(list(client.jobs())), unfinished(client.store)) == (1, [])


def test_a_run_does_not_take_another_job_for_its_own(client, suite):
    client.submit([{"model": "m", "prompt": "x"}], id="a")
    with pytest.raises(JobConflict):
        submit(client, suite, "a")


def test_anything_but_a_pass_calls_the_webhook(hooked, suite):
    client = hooked.client
    for wrong in (0, 2, 20):
        report = evaluate(client, suite, doubler(range(wrong)))
    client.cancel(submit(client, suite))
    tick(client)
    client.delete(submit(client, suite))
    tick(client)
    assert [event["type"] for event in hooked.events] == [
        f"evaluation.{outcome}" for outcome in ("inconclusive", "regressed", "failed", "failed")
    ]
    regressed, cancelled, deleted = (event["data"] for event in hooked.events[1:])
    assert (regressed["id"], regressed["reasons"]) == (report.id, report.reasons)
    assert "cancelled" in cancelled["reasons"][0]
    assert "deleted" in deleted["reasons"][0]


def test_ticks_at_once_make_one_report(hooked, suite):
    client = hooked.client
    evaluate(client, suite)
    answer_job(client, submit(client, suite, "a"), doubler(range(20)))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: tick(Client(client.store.address)), range(4)))
    tick(client)
    assert len({event["id"] for event in hooked.events}) == 1
    assert [run.verdict for run in runs.recent(client.store)] == ["regressed", "pass"]
    assert len(history.read(client.store, "nightly")) == 2


def test_a_submission_that_dies_anywhere_is_whole_or_nothing(tmp_path, suite, monkeypatch):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.001")
    endings = Counter()
    for writes in range(99):
        client = Client(tmp_path / f"store-{writes}")
        try:
            with crash_at_write(client.store, writes):
                submit(client, suite, "a")
            break
        except Crash:
            time.sleep(0.002)
        tick(client)
        if queued.exists(client.store, "a"):
            answer_job(client, "a", doubler())
            tick(client)
        endings[tuple(run.verdict for run in runs.recent(client.store))] += 1
    assert set(endings) == {(), ("pass",)}


def test_scoring_that_dies_anywhere_is_finished_by_the_next_tick(hooked, suite):
    client = hooked.client
    for writes in range(99):
        run_id = submit(client, suite)
        answer_job(client, run_id, doubler(failing=[0]))
        client.cancel(run_id)  # which only assembles it, as every line has its record
        try:
            with crash_at_write(client.store, writes):
                queued.finish(client, run_id)
            break
        except Crash:
            tick(client)
        assert client.store.get(runs.folder_of(run_id) + runs.PAGE)
        assert next(runs.recent(client.store)).verdict == "inconclusive"
        assert history.read(client.store, "nightly")[-1].id == run_id
        assert [event["data"]["id"] for event in hooked.events][writes:] == [run_id]
    assert writes > 5


def test_a_fault_in_scoring_fails_the_run_and_not_every_tick(client, suite, monkeypatch):
    monkeypatch.setattr(conclusion.scoring, "score_all", lambda *_: 1 / 0)
    assert evaluate(client, suite).outcome == "failed"
    assert not unfinished(client.store)


def test_a_tick_does_no_more_as_finished_runs_pile_up(client, suite, monkeypatch):
    monkeypatch.setattr(history, "LATEST", 2)
    touched = []
    get, entries = FolderStore.get, FolderStore.entries

    def listing(store, *arguments, **options):
        for entry in entries(store, *arguments, **options):
            touched.append(entry.key)
            yield entry

    monkeypatch.setattr(FolderStore, "get", lambda self, key: touched.append(key) or get(self, key))
    monkeypatch.setattr(FolderStore, "entries", listing)
    costs = []
    for _ in range(6):
        touched.clear()
        evaluate(client, suite)
        tick(client)
        costs.append(len(touched))
    assert costs[-1] == costs[2]


def test_the_list_pages_newest_first(client, suite):
    for run_id in "abc":
        submit(client, suite, run_id)
    newest = next(runs.recent(client.store))
    assert [newest.id, *(run.id for run in runs.recent(client.store, newest.cursor))] == list("cba")
    assert runs.report(client.store, "../a") is None
