"""What is old goes without a trace, and what is needed stays."""

import math
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchmill.jobs import Client, JobOptions, files, retention
from batchmill.jobs import tick as ticking
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.errors import NewerFormat, StoreError, UsageError
from batchmill.jobs.evaluation.execution import each, queued
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import load_suite
from batchmill.jobs.files import uploads
from batchmill.jobs.retention import needs, pruning, removal
from batchmill.jobs.retention.pruning import Pruning
from batchmill.jobs.schedules import editing, firing, registry
from batchmill.jobs.settings import Settings
from testkit import evaluating
from testkit.counting import greedy, submit, work
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import DOUBLING, answer_job, command, doubler, doubling_rows, tick
from testkit.handwork import answer_all
from testkit.releases import RELEASES, unpack
from testkit.serving import chat_lines, in_thread

DAY = 86_400
JUDGE = "judge = {model = 'the/judge', prompt = '{{ output }}?'}"


def approving(request):
    return {"message": {"content": "yes"}, "label_probabilities": {"yes": 0.9, "no": 0.1}}


def prune(client, older_than=0):
    """The ids that were removed, by kind."""
    time.sleep(0.002)  # the indexes count in milliseconds
    done, removed = Pruning(client.store, older_than), {}
    for old in done:
        if not old.kept_because:
            removed.setdefault(old.kind, set()).add(old.id)
    assert not done.troubles
    return removed


def finished(client, id=None):
    return answer_all(client, submit(client, greedy("a"), id))


def upload(client):
    file_id, key = uploads.new_id()
    client.store.put(key, b"{}\n")
    return uploads.publish(
        client.store, file_id, uploads.Metadata(filename="a", bytes=3, lifetime=None)
    ).id


def keys(client):
    return {entry.key for entry in client.store.entries("")}


def schedule(client, source, **options):
    draft = editing.draft("daily", "0 0 1 1 *", "UTC", str(source), skip_if_running=False)
    editing.add(client.store, draft, JobOptions(**options))


def move_clock(monkeypatch, seconds, store_stays=False):
    clock = SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)
    for module in (retention, pruning):
        monkeypatch.setattr(module, "time", clock)
    if not store_stays:
        monkeypatch.setattr(retention, "_CLOCK_SLACK_SECONDS", math.inf)


@pytest.fixture
def suite(tmp_path):
    return lambda text=DOUBLING: evaluating.write_suite(
        tmp_path / "suite", text, doubling_rows(range(4))
    )


@pytest.fixture
def run(client, suite):
    def evaluate(run_id=None, text=DOUBLING, **mistakes):
        return evaluating.evaluate(client, suite(text), doubler(**mistakes), run_id)

    return evaluate


def test_the_command_lists_then_removes_and_the_pages_cope(client, run):
    run("first"), run("second")
    with in_thread(client.store.address) as server:
        done, waiting = (server.create(chat_lines(1)) for _ in range(2))
        answer_all(client, done.id)
        flags, before = ("prune", "--store", client.store.address, "--older-than"), keys(client)
        assert command(*flags, "6min").stdout == ""
        planned = command(*flags, "0s", "--dry-run")
        assert keys(client) == before
        assert "Would remove 2 jobs, 1 report and 1 upload." in planned.stderr
        assert f"the unfinished job {waiting.id} uses it" in planned.stderr

        assert command(*flags, "0s").stdout == planned.stdout
        gone = {line.split()[-1] for line in planned.stdout.splitlines()}
        assert gone == {"first", done.id, done.input_file_id}
        assert not [key for key in keys(client) if any(id in key for id in gone)]
        assert not Path(client.store.address, "jobs", done.id).exists()
        assert {batch.id for batch in server.api.batches.list()} == {waiting.id, "second"}
        assert [file.id for file in server.api.files.list(purpose="batch")] == [
            waiting.input_file_id
        ]
        for page in ("/", "/evaluations", "/evaluations/second", "/jobs/second"):
            reply = server.http.get(page)
            assert reply.status_code == 200 and '/first"' not in reply.text
        assert server.http.get("/evaluations/first").status_code == 404
    assert not list(find_damage(client.store, thorough=True))
    assert [past.id for past in run().history] == ["first", "second"]


@pytest.mark.parametrize("age", ["30", "6m", "-1d", "1 month", "nan"])
def test_an_age_needs_a_unit(client, monkeypatch, age):
    with pytest.raises(UsageError, match="such as 30d"):
        command("prune", "--store", client.store.address, f"--older-than={age}")
    monkeypatch.setenv("BATCHMILL_KEEP", age)
    with pytest.raises(UsageError, match=r"BATCHMILL_KEEP: .*such as 30d"):
        Settings.load()


def test_age_counts_from_the_end(client, monkeypatch):
    slow, quick = submit(client, greedy("a")), finished(client)
    between = time.time()
    answer_all(client, slow)
    monkeypatch.setattr(
        pruning, "time", SimpleNamespace(time=lambda: between + DAY, monotonic=time.monotonic)
    )
    assert prune(client, DAY) == {"job": {quick}}


def test_a_job_stays_while_an_unfinished_one_draws_on_it(client):
    source = submit(client, greedy("a"))
    work(client)
    cancelled = client.cancel(submit(client, greedy("c"))).id
    later = {submit(client, greedy("a", "b"), reuse=source), client.retry(cancelled)}
    assert prune(client) == {}
    work(client)
    assert prune(client) == {"job": {source, cancelled, *later}}


def test_a_schedule_still_reuses_its_previous_answers(client, tmp_path):
    source = evaluating.write_rows(tmp_path / "in.jsonl", greedy("a", "b"))
    schedule(client, source, model="echo", reuse="previous")
    oldest, _ = firing.run_now(client, "daily"), work(client)
    firing.run_now(client, "daily"), work(client)
    client.cancel(firing.run_now(client, "daily"))
    assert prune(client) == {"job": {oldest}}
    firing.run_now(client, "daily")
    assert work(client) == []


def test_a_due_time_does_not_fire_twice(client, tmp_path, monkeypatch):
    schedule(client, evaluating.write_rows(tmp_path / "in.jsonl", greedy("a")), model="echo")
    registry.update(client.store, "daily", lambda it: setattr(it, "next_at", time.time() - 1))
    firing.start(client, claimed := firing._claim(client, "daily"), claimed.claim.firing)
    assert (work(client), prune(client)) == (["a"], {})
    registry.update(client.store, "daily", lambda it: setattr(it.claim, "until", 0))
    tick(client)
    assert (work(client), prune(client)) == ([], {"job": {claimed.claim.firing.id}})
    tick(client)
    assert not list(client.jobs())


def test_each_kind_of_baseline_stays_and_still_serves(client, run):
    named = DOUBLING + "[baseline]\nrun = 'release'"
    run("release", wrong=[0]), run("best"), run("middling", wrong=[0, 1])
    run("previous-one", wrong=[0, 1, 2]), run("broken", named, failing=range(4))
    assert prune(client) == {"report": {"middling"}, "job": {"middling"}}
    assert prune(client) == {}
    for text, expected in [
        (DOUBLING, "previous-one"),
        (DOUBLING + "[baseline]\nrun = 'best'", "best"),
        (named, "release"),
    ]:
        assert run(text=text, wrong=[0]).comparisons[0].baseline_run == expected


def test_a_baseline_that_only_a_schedule_or_a_queued_run_names_stays(client, run, suite):
    run("a", wrong=[0]), run("b", wrong=[0]), run("c")
    schedule(client, suite(DOUBLING + "[baseline]\nrun = 'a'"))
    evaluating.submit(client, suite(DOUBLING + "[baseline]\nrun = 'b'"))
    assert prune(client) == {}
    editing.remove(client.store, "daily")
    assert prune(client)["report"] == {"a"}


def test_an_evaluation_keeps_its_job_while_its_judge_runs(client, suite):
    judged = DOUBLING.replace('"number"', '"judge"') + JUDGE
    first = evaluating.submit(client, suite(judged))
    answer_job(client, first, doubler())
    tick(client)
    assert prune(client) == {}
    answer_job(client, queued.judge_job_id(first), approving)
    evaluating.assemble(client, queued.judge_job_id(first))
    assert prune(client) == {}
    tick(client)
    assert (runs.report(client.store, first).status, prune(client)) == ("completed", {})
    second = evaluating.submit(client, suite(judged))
    answer_job(client, second, doubler())
    tick(client)
    answer_job(client, queued.judge_job_id(second), approving)
    tick(client)
    assert prune(client) == {"report": {first}, "job": {first, queued.judge_job_id(first)}}


def test_no_checkpoint_is_scored_again_and_a_late_one_keeps_its_baseline(client, suite, tmp_path):
    path = suite(DOUBLING.replace('model = "some/model"', "each = 'run/checkpoint-*'"))
    plan = make_plan(load_suite(path))

    def score(*steps):
        for step in steps:
            evaluating.stand_in_checkpoint(tmp_path / f"suite/run/checkpoint-{step}")
        run_ids = list(each.submit(client, plan, each.survey(client.store, plan.suite)))
        for run_id in run_ids:
            answer_job(client, run_id, doubler())
        tick(client)
        return run_ids

    evaluating.stand_in_checkpoint(tmp_path / "suite/run/checkpoint-3").joinpath(
        "config.json"
    ).unlink()
    one, two, four, _ = score(1, 2, 4, 5)
    schedule(client, path)
    assert prune(client)["report"] == {one, four}
    (late,) = score(3)
    assert runs.report(client.store, late).comparisons[0].baseline_run == two


def test_nothing_goes_that_an_unreadable_schedule_may_need(client):
    job, file = finished(client), upload(client)
    client.store.put(registry.key_of("daily"), b"damaged")
    time.sleep(0.002)
    done = Pruning(client.store, 0)
    assert [old.id for old in done] == [file]
    assert "No job is removed, as the schedule daily may need it" in done.troubles[0]
    assert client.status(job).is_finished


def test_content_without_metadata_goes_once_no_upload_can_be_ending(client, monkeypatch):
    file_id, key = uploads.new_id()
    client.store.put(key, b"{}")
    assert prune(client) == {}
    move_clock(monkeypatch, 2 * DAY)
    assert (prune(client, DAY), keys(client)) == ({"upload": {file_id}}, set())


def test_a_tick_finishes_a_prune_that_died_at_any_write(receiver, client, run, tmp_path):
    run("old"), run("new"), finished(client, "plain"), upload(client)
    time.sleep(0.002)
    events, everything = len(receiver.events), keys(client)
    for writes in count():
        copy = Client(shutil.copytree(client.store.address, tmp_path / str(writes)))
        try:
            with crash_at_write(copy.store, writes):
                prune(copy)
            break
        except Crash:
            pass
        for job in copy.jobs():
            assert list(copy.results(job.id))
        for summary in runs.recent(copy.store):
            assert runs.load(copy.store, summary.id).outcomes("main", "double")
        for file in files.listing(copy.store, "batch", None, oldest=False):
            assert copy.store.get(file.key)
        tick(copy)
        for name in ("evaluations/.*old", "(jobs/old/|index/created/.*-old)", "plain", "^files/"):
            left, had = (
                {key for key in it if re.search(name, key)} for it in (keys(copy), everything)
            )
            assert left in (had, set()), writes
        assert keys(copy) <= everything
    assert writes > 25 and len(receiver.events) == events


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_prunes_at_once_are_harmless(request, tmp_path, where):
    client = Client(request.getfixturevalue("s3_store") if where == "s3" else tmp_path / "store")
    running = submit(client, greedy("a"))
    before = keys(client)
    old = {client.cancel(submit(client, greedy("a"))).id for _ in range(5)}
    upload(client)
    with ThreadPoolExecutor(3) as pool:
        passes = list(pool.map(prune, [Client(client.store.address) for _ in range(3)]))
    assert set().union(*(removed.get("job", ()) for removed in passes)) == old
    assert (keys(client), work(client)) == (before, ["a"])
    assert client.status(running).status == "completed"


def test_a_stale_mark_spares_whatever_has_taken_its_id(client, run):
    run("run"), run(), finished(client, "job")
    time.sleep(0.002)
    marks = [old.mark for old in Pruning(client.store, 0) if not old.kept_because]
    run("run"), finished(client, "job")
    before = keys(client)
    for mark in marks:
        removal.remove(client.store, mark)
    assert (len(marks), keys(client)) == (3, before)


def test_ticks_prune_now_and_then_and_read_no_job_that_is_young(client, monkeypatch):
    jobs = [finished(client) for _ in range(3)]
    monkeypatch.setenv("BATCHMILL_KEEP", "30d")
    monkeypatch.setattr(ticking, "_PRUNING_SECONDS", 0)
    monkeypatch.setattr(pruning, "_AT_ONCE", 2)
    keeper, read = Client(client.store.address), []
    get = keeper.store.get
    monkeypatch.setattr(keeper.store, "get", lambda key: read.append(key) or get(key))
    move_clock(monkeypatch, 30 * DAY - 600)
    assert not tick(keeper)["pruned"]
    move_clock(monkeypatch, 30 * DAY + 600)
    assert not tick(keeper)["pruned"]
    assert not [key for key in read if any(job in key for job in jobs)]
    move_clock(monkeypatch, 30 * DAY + 3600)
    assert not tick(client)["pruned"]
    assert [tick(keeper)["pruned"] for _ in range(3)] == [2, 1, 0]
    assert not list(client.jobs())


def test_a_tick_whose_clock_runs_ahead_removes_nothing(client, monkeypatch):
    job = finished(client)
    monkeypatch.setenv("BATCHMILL_KEEP", "30d")
    move_clock(monkeypatch, 400 * DAY, store_stays=True)
    (trouble,) = ticking.Tick(Client(client.store.address)).run().troubles
    assert "clock is 576,000 minutes ahead" in trouble and client.status(job).is_finished


def test_a_need_that_arises_during_a_pass_is_met(client, monkeypatch):
    monkeypatch.setattr(pruning, "_AT_ONCE", 1)
    monkeypatch.setattr(needs, "_FRESH_SECONDS", 0)
    source = submit(client, greedy("a"))
    work(client)
    other = finished(client)
    time.sleep(0.002)
    under_way = iter(Pruning(client.store, 0))
    assert next(under_way).id == other
    later = submit(client, greedy("a"), reuse=source)
    assert [old.kept_because for old in under_way] == [f"the unfinished job {later} uses it"]


def test_files_that_a_user_put_beside_ours_stay(client, run):
    run("old"), run("new")
    theirs = {"evaluations/old/notes.md", "jobs/old/results.csv", "files/contents/mine"}
    for key in theirs:
        client.store.put(key, b"mine")
    assert prune(client) == {"report": {"old"}, "job": {"old"}}
    assert {key for key in keys(client) if re.search(r"\bold\b|mine", key)} == theirs


def test_only_the_index_entry_of_a_job_that_is_wholly_gone_is_dropped(client):
    gone, damaged = finished(client), finished(client)
    client.store.delete_folder(f"jobs/{gone}/")
    client.store.delete(f"jobs/{damaged}/job.json")
    expected = {key for key in keys(client) if gone not in key}
    assert (prune(client), keys(client)) == ({}, expected)


def test_what_a_later_release_wrote_stays(client, run):
    run("old"), run("new")
    client.store.put("evaluations/old/report.json", b'{"format": 99}')
    client.store.delete("index/evaluations/suites/nightly.json")
    assert prune(client) == {"report": {"new"}, "job": {"new"}}
    client.store.put("store.json", b'{"format": 99}')
    with pytest.raises(NewerFormat):
        prune(client)


def test_a_pass_stops_in_a_store_that_refuses_to_delete(client, monkeypatch):
    def refuse(key):
        raise StoreError("Access denied.")

    for _ in range(60):
        upload(client)
    time.sleep(0.002)
    with monkeypatch.context() as patch:
        patch.setattr(client.store, "delete", refuse)
        done = Pruning(client.store, 0)
        assert (list(done), done.troubles) == ([], ["Access denied."] * 32)
    tick(client)
    assert len(prune(client)["upload"]) == 28


@pytest.mark.parametrize("release", RELEASES)
def test_a_store_of_an_earlier_release_is_pruned(release, tmp_path):
    unpack(release, tmp_path)
    client = Client(tmp_path / "store")
    before = keys(client)
    removed = prune(client)
    (file_id,) = removed.pop("upload")
    assert removed == {"job": {"finished"}}
    assert keys(client) == {key for key in before if not re.search(f"finished|{file_id}", key)}
