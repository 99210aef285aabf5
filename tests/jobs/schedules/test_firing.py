import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmill.jobs import BatchmillError, Client, JobOptions
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.records import Problem
from batchmill.jobs.schedules import editing, firing, registry
from batchmill.jobs.tick import Tick
from testkit.crashes import Crash, crash_at_write
from testkit.evaluating import DOUBLING, answer_job, command, doubler, tick, write_suite
from testkit.fleet import prompts, write_jsonl
from testkit.handwork import answer_all

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def requests(tmp_path):
    return str(write_jsonl(tmp_path / "requests.jsonl", prompts(3)))


def add(client, source, cron="0 2 * * *", timezone="UTC", skip=False, replace=False, name="n"):
    draft = editing.draft(name, cron, timezone, source, skip)
    return editing.add(client.store, draft, JobOptions(), replace)


def jobs(client):
    """Their due times, as MMDDTHHMM."""
    return sorted(job.id[len("n-2020") : -1] for job in client.jobs())


def history(client):
    schedule = registry.load(client.store, "n")
    return [(registry.status_of(client.store, run).status, run.missed) for run in schedule.runs]


def test_each_due_time_starts_one_run_even_if_the_last_is_still_going(client, requests, clock):
    add(client, requests)
    for moment, fired in [("01-01 01:59", 0), ("01-01 02:00", 1), ("01-01 02:01", 0)]:
        clock(moment)
        assert tick(client)["fired"] == fired
    clock("01-02 02:00")
    tick(client)
    assert jobs(client) == ["0101T0200", "0102T0200"]
    client.delete("n-20200102T0200Z")
    tick(client)
    assert history(client) == [("deleted", 0), ("running", 0)]


def test_downtime_is_made_up_for_by_one_run(client, requests, clock):
    add(client, requests)
    clock("01-05 09:00")
    tick(client), tick(client)
    assert (jobs(client), history(client)) == (["0105T0200"], [("running", 4)])


def test_a_schedule_may_skip_while_its_last_run_is_going(hooked, requests, clock, monkeypatch):
    monkeypatch.setattr(registry, "RUNS_KEPT", 3)
    client = hooked.client
    add(client, requests, skip=True)
    for day in range(1, 6):
        clock(f"01-0{day} 02:00")
        tick(client)
    assert [event["type"] for event in hooked.events] == ["schedule.skipped"] * 4
    answer_all(client, "n-20200101T0200Z")
    clock("01-06 02:00")
    tick(client)
    assert jobs(client) == ["0101T0200", "0106T0200"]


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        (["03-28", "03-29", "03-30"], ["0328T0130", "0329T0100", "0330T0030"]),
        (["10-24", "10-25", "10-26"], ["1024T0030", "1025T0030", "1026T0130"]),
    ],
)
def test_a_change_of_the_clocks_neither_drops_nor_doubles_a_run(
    client, requests, clock, days, expected
):
    clock(f"{days[0]} 00:00")
    add(client, requests, "30 2 * * *", "Europe/Paris")
    for moment in (f"{day} 0{hour}:{tens}0" for day in days for hour in "012" for tens in "012345"):
        clock(moment)
        firing.fire(client, "n")
    assert (jobs(client), history(client)) == (expected, [("running", 0)] * 3)


def test_tickers_at_once_start_one_run(client, tmp_path, clock):
    add(client, write_suite(tmp_path))
    with ThreadPoolExecutor() as pool:
        for day in range(1, 4):
            clock(f"01-0{day} 02:00")
            counts = pool.map(lambda _: tick(Client(client.store.address)), range(4))
            assert sum(it["fired"] for it in counts) == 1
    assert len(jobs(client)) == len(list(runs.recent(client.store))) == 3


@pytest.mark.parametrize("kind", ["input", "suite"])
def test_a_tick_that_dies_anywhere_costs_no_run(tmp_path, requests, clock, monkeypatch, kind):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.0001")
    for writes in range(99):
        client = Client(tmp_path / f"store-{writes}")
        clock("01-01 00:00")
        add(client, requests if kind == "input" else write_suite(tmp_path))
        clock("01-01 02:00")
        try:
            with crash_at_write(client.store, writes):
                firing.fire(client, "n")
            break
        except Crash:
            clock("01-01 02:01")
        tick(client)
        assert (jobs(client), history(client)) == (["0101T0200"], [("running", 0)])
    assert writes > 5


def test_an_input_that_kills_every_tick_is_given_up(hooked, requests, clock):
    client = hooked.client
    add(client, requests)
    for hour in range(firing.MAX_ATTEMPTS):
        clock(f"01-01 {2 + 2 * hour:02}:00")
        with pytest.raises(Crash), crash_at_write(client.store, 1):
            firing.fire(client, "n")
    clock("01-01 23:00")
    tick(client)
    assert (history(client), hooked.events[0]["type"]) == ([("failed", 0)], "schedule.failed")


def test_a_run_waits_out_an_outage_of_redis_and_survives_a_flush(tmp_path, redis, requests, clock):
    client = Client(tmp_path / "store", redis.url)
    add(client, requests)
    clock("01-01 02:00")
    redis.kill()
    assert Tick(client).run().troubles
    redis.start()
    assert tick(client)["fired"] == 1
    redis.client.flushall()
    counts = tick(client)
    assert (counts["fired"], counts["requeued"], jobs(client)) == (0, 1, ["0101T0200"])


def test_a_pause_starts_nothing_and_is_not_made_up_for(client, requests, clock):
    add(client, requests)
    editing.pause(client.store, "n")
    clock("01-03 03:00")
    tick(client)
    assert add(client, requests, replace=True).paused
    editing.resume(client.store, "n")
    tick(client)
    clock("01-04 02:00")
    editing.resume(client.store, "n")
    tick(client)
    assert (jobs(client), history(client)) == (["0104T0200"], [("running", 0)])


def test_a_replacement_of_another_kind_keeps_the_runs(client, tmp_path, requests, clock):
    add(client, write_suite(tmp_path))
    clock("01-01 02:00")
    tick(client)
    add(client, requests, skip=True, replace=True)
    clock("01-02 02:00")
    tick(client)
    assert history(client) == [("skipped", 0), ("running", 0)]
    answer_job(client, "n-20200101T0200Z", doubler())
    tick(client)
    clock("01-03 02:00")
    tick(client)
    answer_all(client, "n-20200103T0200Z")
    add(client, write_suite(tmp_path), replace=True)
    assert history(client) == [("completed", 0), ("skipped", 0), ("pass", 0)]


def test_the_list_tells_of_failed_lines_and_missed_times(client, requests, clock):
    add(client, requests)
    clock("01-03 02:00")
    tick(client)
    answer_job(client, "n-20200103T0200Z", lambda _: Problem("out_of_memory", "No room."))
    tick(client)
    listing = "schedule", "list", "--store", client.store.address
    assert command(*listing).stdout.splitlines()[2:] == [
        "n-20200103T0200Z: Every line failed.",
        "n-20200103T0200Z: 2 due times before it passed with no tick.",
    ]
    (run,) = json.loads(command(*listing, "--json").stdout)[0]["runs"]
    assert (run["status"], run["request_counts"]["failed"], run["missed"]) == ("completed", 3, 2)


def test_local_files_are_copied_and_s3_is_read_afresh(hooked, s3, s3_store, tmp_path, clock):
    client, address = hooked.client, f"{s3_store}/requests.jsonl"
    versions = [json.dumps({"model": "m", "prompt": text}).encode() for text in "ab"]
    add(client, s3.put(address, versions[0]))
    add(client, write_suite(tmp_path / "gone"), name="suite")
    for file in (tmp_path / "gone").iterdir():
        file.unlink()
    for day, data in enumerate(versions, 1):
        s3.put(address, data)
        clock(f"01-0{day} 02:00")
        tick(client)
        origin = client.status(f"n-2020010{day}T0200Z").origin
        assert origin["input_sha256"] == hashlib.sha256(data).hexdigest()
    answer_job(client, "suite-20200101T0200Z", doubler())

    s3.client.delete_object(Bucket=s3.bucket, Key=s3.key_of(address))
    clock("01-03 02:00")
    tick(client)
    assert runs.report(client.store, "suite-20200101T0200Z").schedule == "suite"
    (event,) = hooked.events
    assert (event["type"], history(client)[0]) == ("schedule.failed", ("failed", 0))
    assert "does not exist" in event["data"]["reason"]


def test_work_that_could_never_run_is_refused_and_leaves_nothing(client, tmp_path):
    nameless = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x"}])
    misspelt = write_suite(tmp_path, DOUBLING + "shot = 1")
    for source, hint in [(nameless, "No model"), (misspelt, "shot"), ("gone", "does not exist")]:
        with pytest.raises(BatchmillError, match=hint):
            add(client, str(source))
    assert not list(client.store.entries("schedules/"))


def test_the_commands(client, tmp_path, monkeypatch):
    def schedule(*arguments):
        return command("schedule", *arguments).stdout

    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    (tmp_path / "rows.csv").write_text("text\nhello\n")
    adding = ["add", "n", str(tmp_path / "rows.csv"), "--cron", "0 2 * * *"]
    adding += ["--timezone", "Europe/Paris", "--model", "m", "--template", "Say {{ text }}"]
    schedule(*adding)
    with pytest.raises(BatchmillError, match="--replace"):
        schedule(*adding)
    assert "2020-01-01 02:00 CET" in schedule("list")
    schedule("pause", "n")
    job = client.status(schedule("run-now", "n").strip())
    assert (job.models, job.origin["schedule"]) == (["m"], "n")
    assert schedule("list").split()[-4:-1] == ["paused", job.id, "running"]
    schedule(*adding, "--replace"), schedule("resume", "n")
    (listed,) = json.loads(schedule("list", "--json"))
    assert (listed["paused"], listed["runs"][0]["id"]) == (False, job.id)
    schedule("remove", "n")
    assert not list(client.store.entries("schedules/"))
    with pytest.raises(BatchmillError, match="no schedule"):
        schedule("pause", "n")
