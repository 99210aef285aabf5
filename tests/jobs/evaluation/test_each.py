"""Every whole checkpoint gets one run, and is compared in step order, whatever happens."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmill.jobs import Client
from batchmill.jobs.errors import UsageError
from batchmill.jobs.evaluation import unfinished
from batchmill.jobs.evaluation.execution import conclusion, each, queued
from batchmill.jobs.evaluation.execution.waiting import waiting_reasons
from batchmill.jobs.evaluation.reports import history, ledger, runs
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.evaluation.views import chart
from batchmill.jobs.webhooks import webhook
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import (
    DOUBLING,
    answer_job,
    assemble,
    command,
    doubler,
    doubling_rows,
    stand_in_checkpoint,
    tick,
    write_suite,
)
from testkit.fleet import cli

WATCHING = DOUBLING.replace('model = "some/model"', "each = 'run/checkpoint-*'")


class Training:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder
        self.suite = self.rewrite(WATCHING)

    def rewrite(self, text):
        return write_suite(self.folder, text, doubling_rows(range(10)))

    def save(self, *steps):
        return [stand_in_checkpoint(self.folder / f"run/checkpoint-{step}") for step in steps]

    def sweep(self, client=None):
        client, plan = client or self.client, make_plan(load_suite(self.suite))
        return list(each.submit(client, plan, each.survey(client.store, plan.suite)))

    def score(self, step, **mistakes):
        self.save(step)
        (run_id,) = self.sweep()
        answer_job(self.client, run_id, doubler(**mistakes))
        tick(self.client)
        return runs.report(self.client.store, run_id)

    def baseline_step(self, report):
        steps = (runs.report(self.client.store, it.baseline_run) for it in report.comparisons)
        return next((other.checkpoint.step for other in steps), None)


@pytest.fixture
def training(hooked, tmp_path):
    return Training(hooked.client, tmp_path / "suite")


def test_runs_are_scored_in_step_order_however_their_jobs_end(training, hooked):
    client = training.client
    training.save(1000, 200, 30)
    first, second, third = training.sweep()
    assert training.sweep() == []
    answer_job(client, third, doubler())
    answer_job(client, second, doubler(range(8)))
    assert not tick(client)["evaluated"]
    assert f"scored after {second}" in waiting_reasons(client, [third])[third]
    answer_job(client, first, doubler())
    assert tick(client)["evaluated"] == 3
    reports = [runs.report(client.store, run_id) for run_id in (first, second, third)]
    assert [(it.checkpoint.step, training.baseline_step(it), it.verdict) for it in reports] == [
        (30, None, "pass"),
        (200, 30, "regressed"),
        (1000, 200, "pass"),
    ]
    assert [event["data"]["checkpoint"]["step"] for event in hooked.events] == [200]
    assert training.sweep() == []


def test_a_late_checkpoint_takes_its_place_among_the_steps(training):
    training.rewrite(WATCHING + "[baseline]\nrun = 'best'")
    (late,) = training.save(200)
    (late / "model.safetensors").write_bytes((late / "model.safetensors").read_bytes()[:-1])
    training.score(100, wrong=range(8))
    training.score(500)
    report = training.score(200, wrong=range(7))
    assert (training.baseline_step(report), report.verdict) == (100, "pass")
    drawn = chart.chart(report, "double", "accuracy")
    assert [label.text for label in drawn.labels] == ["100", "200", "500"]
    a, b, c = drawn.lines[0]
    assert (b.x - a.x) / (c.x - a.x) == pytest.approx(0.25, abs=0.01)
    assert (a.y > b.y > c.y, b.is_now) == (True, True)

    training.rewrite(WATCHING)
    training.score(300)
    assert training.baseline_step(training.score(600)) == 500


@pytest.mark.parametrize(("before", "alerts"), [(None, "inconclusive"), (50, "regressed")])
def test_a_wreck_is_reported_once_even_if_its_baseline_comes_late(training, hooked, before, alerts):
    if before:
        training.score(before)
    training.score(200, wrong=range(9))
    late = training.score(100)
    (event,) = hooked.events
    assert event["type"] == f"evaluation.{alerts}"
    assert all(it.startswith("checkpoint-200 passed before") for it in late.reasons)
    assert "accuracy went from 100.0% to 10.0%" in event["data"]["reasons"][0]


@pytest.mark.parametrize(
    "names",
    [
        ["x7k2/checkpoint-100", "b9q1/checkpoint-200"],
        ["a/loss=2.9-step=100", "a/loss=2.1-step=200"],
        ["epoch-9/step-200", "epoch-10/step-100"],
        ["a/model-9", "a/model-10"],
        ["a/checkpoint-9", "a/checkpoint-final"],
    ],
)
def test_the_order_is_that_of_training_whatever_else_a_name_holds(training, names):
    training.rewrite(WATCHING.replace("checkpoint-*", "*/*"))
    for name in names:
        stand_in_checkpoint(training.folder / "run" / name)
    first, second = training.sweep()
    answer_job(training.client, first, doubler())
    answer_job(training.client, second, doubler(range(9)))
    tick(training.client), tick(training.client)  # one tick takes the runs in the order of ids
    report = runs.report(training.client.store, second)
    assert (report.checkpoint.name, report.verdict) == (names[1], "regressed")


def test_a_folder_with_no_step_is_no_later_step(training):
    training.score("last", wrong=range(9))
    assert training.score(200).verdict == "pass"


def test_a_trial_of_another_model_is_no_baseline_of_the_next_checkpoint(training):
    client, first = training.client, training.score(100)
    trial = each.swapped(make_plan(load_suite(training.suite)), {"main": "other/model"})
    queued.submit(client, trial, "trial")
    answer_job(client, "trial", doubler(range(9)))
    tick(client)
    assert first.id in history.next_baselines(history.read(client.store, "nightly"), 0)
    assert training.score(200, wrong=range(9)).verdict == "regressed"


def test_eval_with_nothing_new_sends_the_alert_that_is_still_waiting(training, hooked, monkeypatch):
    training.score(100)
    with monkeypatch.context() as patch:
        patch.setattr(webhook, "deliver", lambda *_, **__: 0)
        training.score(200, wrong=range(9))
    assert not hooked.events
    assert command("eval", training.suite, "--store", training.client.store.address).exit_code == 0
    assert [event["type"] for event in hooked.events] == ["evaluation.regressed"]


def test_a_long_run_is_charted_from_its_start_and_nothing_runs_twice(training, monkeypatch):
    monkeypatch.setattr(history, "LATEST", 3)
    client, steps = training.client, range(10, 130, 10)
    training.save(*steps)
    run_ids = training.sweep()
    for run_id in run_ids:
        answer_job(client, run_id, doubler())
    assert tick(client)["evaluated"] == len(steps)
    kept = {run.id for run in history.read(client.store, "nightly")}
    assert (run_ids[1] in kept, len(kept)) == (False, 6)
    charted = [run.checkpoint.step for run in runs.report(client.store, run_ids[-1]).history]
    assert (charted[0], charted[2:]) == (10, [80, 90, 100, 110])

    report = training.score(25)
    assert (training.baseline_step(report), report.later[0].checkpoint.step) == (20, 30)
    for run_id in run_ids:
        client.delete(run_id)
        client.store.delete_folder(runs.folder_of(run_id))
    for entry in client.store.entries("index/evaluations/checkpoints/"):
        client.store.put(entry.key, b"damaged")
    assert training.sweep() == []


def test_sweeps_and_ticks_at_once_make_one_run_each(training, hooked):
    client = training.client
    training.save(1, 2, 3)
    with ThreadPoolExecutor() as pool:
        clients = [Client(client.store.address) for _ in range(4)]
        list(pool.map(training.sweep, clients))
        tick(client)
        run_ids = unfinished(client.store)
        assert sorted(job.id for job in client.jobs()) == run_ids
        for run_id, wrong in zip(run_ids, (0, 8, 8), strict=True):
            answer_job(client, run_id, doubler(range(wrong)))
        work = [pool.submit(step, it) for it in clients for step in (tick, training.sweep)]
        for future in work:
            future.result()
    tick(client)
    assert [run.verdict for run in runs.recent(client.store)] == ["pass", "regressed", "pass"]
    assert (len({event["id"] for event in hooked.events}), unfinished(client.store)) == (1, [])


def test_a_sweep_that_dies_anywhere_is_finished_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.001")
    for writes in range(99):
        client = Client(tmp_path / f"store-{writes}")
        training = Training(client, tmp_path / "suite")
        training.save(1, 2)
        try:
            with crash_at_write(client.store, writes):
                training.sweep()
            break
        except Crash:
            time.sleep(0.005)
        training.sweep()
        tick(client)
        first, second = unfinished(client.store)
        assert sorted(job.id for job in client.jobs()) == [first, second]
        assert queued.read_active_run(client.store, second).after == first
    assert writes > 10


def test_an_ending_that_dies_anywhere_neither_repeats_the_run_nor_loses_its_alert(training, hooked):
    client = training.client
    for writes in range(99):
        training.save(writes)
        (run_id,) = training.sweep()
        answer_job(client, run_id, doubler(failing=[0]))
        assemble(client, run_id)
        try:
            with crash_at_write(client.store, writes):
                queued.finish(client, run_id)
            break
        except Crash:
            assert training.sweep() == []
        tick(client)
        assert training.sweep() == []
        assert [event["data"]["id"] for event in hooked.events][writes:] == [run_id]
    assert writes > 6


def test_a_failed_run_is_repeated_only_once_its_files_or_its_suite_change(training):
    client = training.client

    def fail():
        (run_id,) = training.sweep()
        client.cancel(run_id)
        tick(client)
        assert training.sweep() == []
        return run_id

    (folder,) = training.save(1)
    first = fail()
    (folder / "generation_config.json").write_text("{}")
    assert fail() == f"{first}-2"
    training.rewrite("seed = 1\n" + WATCHING)
    assert training.score(1).status == "completed"
    training.rewrite(WATCHING)
    assert training.sweep() == []


def test_a_checkpoint_whose_job_expired_gets_another_run(training):
    training.rewrite("expires_in = 0.001\n" + WATCHING)
    training.save(1)
    (first,) = training.sweep()
    time.sleep(0.002)
    tick(training.client)
    assert runs.report(training.client.store, first).outcome == "failed"
    assert training.sweep() == [f"{first}-2"]


def test_a_checkpoint_that_the_trainer_deleted_still_comes_first(training):
    (folder,) = training.save(1)
    (first,) = training.sweep()
    shutil.rmtree(folder)
    training.save(2)
    (second,) = training.sweep()
    assert queued.read_active_run(training.client.store, second).after == first


def test_eval_submits_what_is_new_and_says_what_it_passed_over(training, monkeypatch):
    client = training.client
    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    done = command("eval", training.suite, "--submit", "--wait")
    assert (done.exit_code, done.stdout, "No folder matches" in done.stderr) == (0, "", True)
    *_, half = training.save(1, 2, 3)
    (half / "tokenizer.json").unlink()
    done = command("eval", training.suite, "--submit")
    assert "Passed over checkpoint-3: it has no tokenizer.json" in done.stderr
    for run_id, wrong in zip(done.stdout.split(), (0, 9), strict=True):
        answer_job(client, run_id, doubler(range(wrong)))
        assemble(client, run_id)
    done = command("eval", training.suite, "--submit", "--wait", "--json")
    assert [report["verdict"] for report in json.loads(done.stdout)] == ["pass", "regressed"]
    assert done.exit_code == 4
    done = command("eval", training.suite, "--submit", "--wait", "--json")
    assert (done.exit_code, json.loads(done.stdout)) == (0, [])


def test_a_swapped_model_keeps_its_name_and_counts_as_its_checkpoint(training, monkeypatch):
    client = training.client
    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    monkeypatch.chdir(training.folder / "..")
    training.score(1)
    training.save(2)

    def swap(model, run_id):
        command("eval", training.suite, "--submit", "--model", f"main={model}", "--id", run_id)
        assert training.sweep() == []
        answer_job(client, run_id, doubler(range(9)))
        tick(client)
        return runs.report(client.store, run_id)

    for run_id in ("once", "again"):
        report = swap("suite/run/checkpoint-2/", run_id)
        assert (report.checkpoint.step, training.baseline_step(report)) == (2, 1)
    assert training.sweep() == []
    report = swap("hub/model", "other")
    assert (report.models["main"].model, report.checkpoint) == ("hub/model", None)
    assert report.comparisons[0].baseline_run == "again"


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--id a", "--model main="),
        ("--model hub/model", "NAME=MODEL, where NAME is one of the suite's models: main"),
        ("--model main=", "NAME=MODEL"),
        ("--model main=a --model main=b", "twice"),
        ("--model main=run/c-*", "models.main.each"),
    ],
)
def test_a_wrong_flag_is_refused_with_advice(training, flags, hint):
    with pytest.raises(UsageError, match=hint):
        command("eval", training.suite, *flags.split())


def test_on_one_machine_each_checkpoint_runs_once_even_after_a_crash(training, hooked, monkeypatch):
    store, out = training.client.store, training.folder / "out"
    monkeypatch.setenv("BATCHMILL_STORE", store.address)
    monkeypatch.setenv("BATCHMILL_CACHE", str(training.folder / "cache"))
    training.rewrite(WATCHING.replace('"number"', '"regex"') + "pattern = '^good'")
    for folder, weights in zip(training.save(9, 10), ("good", "bad"), strict=True):
        (folder / "weights").write_text(weights)
    done = cli("eval", training.suite, "--out", out)
    assert done.returncode == 4, done.stderr
    bad, good = (runs.report(store, run.id) for run in runs.recent(store))
    assert (good.verdict, bad.verdict, len(hooked.events)) == ("pass", "regressed", 1)
    assert [runs.in_folder(str(it)).report for it in (out / good.id, out)] == [good, bad]

    store.delete_folder("index/evaluations/checkpoints/")  # as if it had died before the ledger
    monkeypatch.setattr(conclusion, "score_run", None)
    assert command("eval", training.suite).exit_code == 4
    assert all(ledger.has(store, report) for report in (good, bad))
    done = command("eval", training.suite, "--out", out / "none")
    assert (done.exit_code, done.stdout, (out / "none").exists()) == (0, "", False)
    assert len({event["id"] for event in hooked.events}) == 1
