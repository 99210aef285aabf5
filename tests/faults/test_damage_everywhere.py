"""Every kind of object in a store is damaged in turn, or gets stray files beside it."""

import json
import os
import random
import re
import shutil
import time
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from batchmill.jobs import BatchmillError, Client, JobOptions, files
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.files import uploads
from batchmill.jobs.state import catalog, leftovers
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.store.checksums import checksum
from batchmill.jobs.tick import Tick
from batchmill.jobs.webhooks.outbox import OutboxEvent
from testkit.damaging import HARMS, harm, work
from testkit.evaluating import DOUBLING, command, doubling_rows, submit, write_suite
from testkit.fleet import DATE, check_answers, codes, folder_records, prompts, write_jsonl
from testkit.webhooks import receiver  # noqa: F401

# The last line waits at a gate, so that its shard stays unfinished with one checkpoint.
HALF = [*prompts(36, special={36: "!gate end"}), "{"]
SMALL = prompts(3)
WORK = "jobs/half/work/*"


class Kind(NamedTuple):
    keys: str  # a pattern, in which {open} is the number of the unfinished shard
    is_reported: bool = False  # it cannot be rebuilt, so `doctor` names it
    troubles_tick: bool = False
    has_checksum: bool = False  # so a flipped bit is noticed too
    costs: str | None = None  # the code that some lines of `half` get


KINDS = {
    "marker": Kind("store.json"),
    "job": Kind("jobs/half/job.json", has_checksum=True),
    "finished_job": Kind("jobs/done/job.json", has_checksum=True),
    "job_copy": Kind(f"{WORK}/job.json", has_checksum=True),
    "state": Kind(f"{WORK}/state.json"),
    "finished_state": Kind("jobs/done/work/*/state.json"),
    "summary": Kind(f"{WORK}/summary.json", has_checksum=True),
    "line_list": Kind(f"{WORK}/lines/*", has_checksum=True),
    "open_lease": Kind(f"{WORK}/leases/{{open}}"),
    "finished_lease": Kind(f"{WORK}/leases/*"),
    "open_shard": Kind(f"{WORK}/shards/{{open}}", True, troubles_tick=True, has_checksum=True),
    "finished_shard": Kind(f"{WORK}/shards/*", True, has_checksum=True),
    "open_checkpoint": Kind(f"{WORK}/records/{{open}}-*", True, has_checksum=True),
    "checkpoint": Kind(f"{WORK}/records/0*", True, has_checksum=True, costs="batch_aborted"),
    "intake": Kind(f"{WORK}/records/intake-*", True, has_checksum=True, costs="input_lost"),
    "manifest": Kind("jobs/done/manifest.json"),
    "result_file": Kind("jobs/done/output.jsonl", has_checksum=True),
    "active_entry": Kind("index/active/default/*-half"),
    "created_entry": Kind("index/created/*-half"),
    "leftover": Kind("index/leftovers/*"),
    "note": Kind("workers/*"),
    "schedule": Kind("schedules/entries/first.json", True, troubles_tick=True),
    "schedule_copy": Kind("schedules/files/first/*", True, has_checksum=True),
    "upload": Kind("files/contents/*", has_checksum=True),
    "upload_note": Kind("files/notes/*", has_checksum=True),
    "expiry_entry": Kind("files/expiring/*"),
    "rejection": Kind("rejected/*", True),
    "event": Kind("outbox/*"),
    "plan": Kind("evaluations/later/plan-*", True, troubles_tick=True, has_checksum=True),
    "report": Kind("evaluations/earlier/report.json", True),
    "page": Kind("evaluations/earlier/report.html"),
    "outcomes": Kind("evaluations/earlier/items/*", True, has_checksum=True),
    "history": Kind("index/evaluations/suites/*"),
    "run_entry": Kind("index/evaluations/active/*"),
    "run_summary": Kind("index/evaluations/created/*-earlier"),
}


def keys_in(folder):
    return sorted(str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store with one of everything."""
    folder = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHMILL_STORE", str(folder / "store"))
        patch.setenv("BATCHMILL_CHECKPOINT_SECONDS", "0.1")
        client, options = Client(), JobOptions(date=DATE)
        suite = write_suite(folder / "suite", DOUBLING, doubling_rows(range(3)))
        submit(client, suite, "earlier")
        work(client)
        _add_finished_job(client)
        client.submit(HALF, id="half", options=JobOptions(date=DATE, shard_size=2))
        work(client, until=lambda: client.status("half").request_counts.completed == 35)
        Tick(client).run()
        submit(client, suite, "later")
        client.submit(SMALL, id="neighbour", options=options)
        source = write_jsonl(folder / "input.jsonl", SMALL)
        for name in ("first", "second"):
            command("schedule", "add", name, source, "--cron", "@yearly", "--date", DATE)
        _add_small_things(client.store)
    return folder / "store"


def _add_finished_job(client):
    """Its event is still in the outbox."""
    client.submit(SMALL, id="done", options=JobOptions(date=DATE))
    work(client)
    event_id = f"evt_{catalog.load(client.store, 'done').token}"
    letter = OutboxEvent.of(event_id, "batch.completed", {"id": "done"})
    client.store.put(letter.key, letter.encode())


def _add_small_things(store):
    file_id, key = uploads.new_id()
    store.put(key, b"an upload, which has to stay whole\n" * 3)
    data = store.get(key).data
    facts = {"bytes": len(data), "lifetime": 3600, "content_checksum": checksum(data)}
    uploads.publish(store, file_id, uploads.Metadata(filename="upload.jsonl", **facts))
    dead_letters.set_aside(store, "0123456789ab", time.time(), None, "It is no JSON.", b"{")
    store.put(leftovers.Leftover("work", "0123456789ab", "gone").key, b"")
    idle = {"model": None, "device": None, "jobs": [], "shards": 0, "lines": 0}
    times = {"started_at": 1, "seen_at": 1, "until": 2}
    note = WorkerInfo(name="host-1-abcd", queue="default", completion_tokens=0, **idle, **times)
    store.put(note.key, note.encode())
    os.utime(Path(store.address, note.key), (1, 1))


@pytest.fixture
def store(original, receiver, tmp_path, monkeypatch):  # noqa: F811
    """A copy of it, with the gate open."""
    shutil.copytree(original, tmp_path / "store")
    (tmp_path / "end").touch()
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    monkeypatch.setenv("BATCHMILL_STORE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


def keys_of(kind, store):
    leases = store.glob(f"{WORK}/leases/*")
    (number,) = (it.name for it in leases if not json.loads(it.read_bytes())["done"])
    found = [key for key in keys_in(store) if fnmatch(key, kind.keys.format(open=number))]
    return found if "{open}" in kind.keys else [key for key in found if number not in key[-60:]]


def fetched(client, job):
    client.download(job, job)
    return folder_records(job)


def damage_in(client):
    """What `doctor` says, but for the folder that the original store has yet to delete."""
    return [it.message for it in find_damage(client.store, thorough=True) if it.kind != "clean-up"]


def listed(*arguments):
    rows = json.loads(command(*arguments, "--json").stdout)
    return {row.get("name") or row["id"]: row.get("status") for row in rows}


def check_that_the_rest_goes_on(client, hook, name):
    """Whatever `name` is not, works. Returns the troubles of a last tick."""
    work(client)
    troubles = Tick(client).run().troubles
    check_answers(fetched(client, "neighbour"), SMALL)
    assert {"neighbour", "done"} <= {event["data"]["id"] for event in hook.events}
    assert set(listed("list")) == {"earlier", "later", "done", "half", "neighbour", None}
    assert set(listed("schedule", "list")) == {"first", "second"}
    assert set(listed("report")) == {"earlier", "later"}
    assert not client.workers()
    assert not list(leftovers.pending(client.store))
    (upload,) = files.listing(client.store, "batch", None, oldest=False)
    assert round(upload.expires_at - upload.position.created_ms // 1000) == 3600
    if name != "plan":
        report = runs.report(client.store, "later")
        has_baseline = name not in ("report", "outcomes")
        assert len(report.comparisons) == has_baseline
        assert any("cannot be read" in it for it in report.reasons) != has_baseline
    return troubles


def test_the_table_has_every_kind_of_object(original):
    def shape(key):
        folder, _, name = re.sub(
            r"^(jobs|evaluations)/\w+|(?<=files/)\w+(?=/\w+/)", "", key
        ).rpartition("/")
        is_fixed = name.endswith((".json", ".html")) and not folder.endswith("entries")
        return re.sub(r"[0-9a-f]{3,}", "", f"{folder}/{name * is_fixed}")

    covered = {shape(key) for kind in KINDS.values() for key in keys_of(kind, original)}
    assert covered == {shape(key) for key in keys_in(original)}


def test_stray_files_beside_every_object_change_nothing(store, receiver):  # noqa: F811
    for key in keys_in(store):
        shutil.copy2(store / key, store / f"{key}.bak")
        shutil.copy2(store / key, store / f"{key} (copy)")
    for folder in [store, *(it for it in store.rglob("*") if it.is_dir())]:
        for stray in ("Thumbs.db", "README", "00000099", "~$lock.json"):
            (folder / stray).write_bytes(b"\xd0\xcf\x11\xe0")
    (entry,) = store.glob("index/active/default/*-half")
    (store / "index/active/default.old").mkdir()
    shutil.copy(entry, store / "index/active/default.old")
    for path in store.glob("index/active/*/*"):
        os.utime(path, (1, 1))  # old enough to be taken for an abandoned submission
    client = Client()

    assert not damage_in(client)
    assert not check_that_the_rest_goes_on(client, receiver, "stray")
    check_answers(records := fetched(client, "half"), HALF)
    assert codes(records) == {37: "invalid_json"}
    assert len(receiver.events) == len({event["id"] for event in receiver.events})
    assert (store / "workers/default/Thumbs.db").exists()


def cases():
    """One harm for each kind, and in the slow tests each harm with two seeds."""
    dice = random.Random(0)
    for name, kind in KINDS.items():
        harms = [it for it in HARMS if it != "flipped" or kind.has_checksum]
        yield pytest.param(name, dice.choice(harms), 0)
        for how, seed in product(harms, (1, 2)):
            yield pytest.param(name, how, seed, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "how", "seed"), list(cases()))
def test_damage_is_contained(original, store, receiver, name, how, seed):  # noqa: F811
    kind, dice = KINDS[name], random.Random(f"{name} {how} {seed}")
    key = dice.choice(keys_of(kind, store))
    harm(store / key, how, dice)
    for copy in ("examined", "abandoned"):
        shutil.copytree(store, copy)

    findings = damage_in(Client("examined"))
    if name in ("result_file", "upload"):  # `doctor` knows only their lengths
        assert len(findings) == (how not in ("garbage", "zeroed", "flipped"))
    else:
        assert len(findings) == kind.is_reported
    assert all(key in message for message in findings)
    check_that_one_can_give_up(Client("abandoned"), name)

    client = Client()
    troubles = check_that_the_rest_goes_on(client, receiver, name)
    assert [key in it for it in troubles] == [True] * kind.troubles_tick
    check_that_nothing_is_silently_wrong(client, name, key)
    if kind.is_reported:
        check_that_the_remedy_works(client, name, original)


def check_that_one_can_give_up(client, name):
    assert len(list(client.results("half", partial=True))) >= 34
    assert client.download("half", "partial", partial=True).request_counts.completed >= 33
    client.download("done", "partial", partial=True)
    assert client.cancel("done").status == "completed"
    assert client.cancel("half").status == "cancelled"
    check_answers(records := fetched(client, "half"), HALF)
    assert len(codes(records)) == {"open_checkpoint": 3, "checkpoint": 4}.get(name, 2)
    for job in ("half", "done"):
        client.delete(job)
        assert not keys_in(Path(client.store.address, "jobs", job))
    assert command("schedule", "remove", "first", "--store", client.store.address).exit_code == 0
    assert not [key for key in keys_in(Path(client.store.address)) if "/first" in key]


def check_that_nothing_is_silently_wrong(client, name, key):
    if name == "open_shard":
        assert key in client.status("half").waiting_reason
        client.submit(HALF, id="half", options=JobOptions(date=DATE, shard_size=2))
        work(client)
    check_answers(records := fetched(client, "half"), HALF)
    costs = KINDS[name].costs
    assert {*codes(records).values(), "invalid_json"} == {costs, "invalid_json"} - {None}
    if costs:
        assert any(key in warning for warning in client.status("half").warnings)

    (upload,) = files.listing(client.store, "batch", None, oldest=False)
    uses = [
        ("result_file", lambda: check_answers(list(client.results("done")), SMALL)),
        ("result_file", lambda: check_answers(fetched(client, client.retry("done")), SMALL)),
        ("upload", lambda: read_whole(upload.open(client.store))),
        ("schedule schedule_copy", lambda: command("schedule", "run-now", "first")),
    ]
    for needs, use in uses:
        if name in needs.split():
            with pytest.raises(BatchmillError, match="damaged"):
                use()
        else:
            use()


def check_that_the_remedy_works(client, name, original):
    if name.startswith("schedule"):
        source = original.parent / "input.jsonl"
        command("schedule", "add", "first", source, "--cron", "@yearly", "--replace")
        assert command("schedule", "run-now", "first").exit_code == 0
        assert len(list(client.store.entries("schedules/files/first/"))) == 1
    elif name == "plan":
        submit(client, str(original.parent / "suite/nightly.toml"), "later")
        Tick(client).run()
        assert runs.report(client.store, "later").status == "completed"
    assert not Tick(client).run().troubles


def read_whole(stream):
    with stream:
        assert stream.read() == b"an upload, which has to stay whole\n" * 3
