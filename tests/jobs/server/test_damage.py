"""The API, the metrics and the dashboard, beside damaged objects and stray files."""

import random
import re
import shutil
import time
from pathlib import Path

import httpx
import openai
import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.schedules import editing, registry
from batchmill.jobs.state.heartbeat import WorkerInfo
from batchmill.jobs.tick import Tick
from batchmill.jobs.webhooks import webhook
from testkit.evaluating import answer_job, doubler, write_suite
from testkit.fleet import prompts
from testkit.handwork import answer, answer_all, claim
from testkit.services import eventually
from testkit.serving import CHAT, chat_lines, in_thread
from testkit.webhooks import receiver  # noqa: F401

LISTS = ["/", "/workers", "/schedules", "/evaluations", "/metrics", "/v1/batches", "/v1/files"]


def metric(server, name):
    return float(re.search(rf"^batchmill_{name} (.*)", server.http.get("/metrics").text, re.M)[1])


def fill(server, folder):
    """One of everything. Returns the paths of the pages about single things."""
    client, store = server.client, server.client.store
    answer_all(client, client.submit([*prompts(3), "{no"], id="done"))
    nightly = editing.draft("nightly", "0 2 * * *", "UTC", write_suite(folder), False)
    editing.add(store, nightly, JobOptions())
    registry.update(store, "nightly", lambda entry: setattr(entry, "next_at", time.time() - 86_400))
    Tick(client).run()
    run = registry.load(store, "nightly").runs[0].id
    answer_job(client, run, doubler())
    Tick(client).run()
    lease = claim(client, client.submit([*prompts(3), "{no"], id="running"))
    answer(lease, lease.unrecorded_lines()[:1])
    times = dict.fromkeys(("started_at", "seen_at", "until"), time.time() + 30)
    counts = dict.fromkeys(("shards", "lines", "completion_tokens"), 0)
    note = WorkerInfo(
        name="w", queue="default", model=None, device=None, jobs=[], **times, **counts
    )
    store.put(note.key, note.encode())
    dead_letters.set_aside(store, "0" * 12, time.time(), None, "It is no JSON.", b"")
    file = server.upload(chat_lines(1), expires_after={"anchor": "created_at", "seconds": 3600}).id
    pages = ["", "/results", "/failures", "/files/output.jsonl"]
    return [
        *(f"/jobs/{job}{page}" for job in ("done", "running") for page in pages),
        *(f"/v1/batches/{job}" for job in ("done", "running")),
        *(f"/v1/files/{name}/content" for name in (file, "file-output-done")),
        *(f"/evaluations/{run}{page}" for page in ("", "/report.json")),
    ]


def test_stray_files_in_every_folder_change_no_answer(server, tmp_path):
    root, paths = tmp_path / "store", LISTS + fill(server, tmp_path)

    def answers():
        replies = [server.http.get(path) for path in paths]
        lists = [server.http.get(path).json() for path in ("/v1/batches", "/v1/files?order=asc")]
        return [(reply.status_code, reply.text.count("<tr")) for reply in replies], lists

    before = answers()
    assert {status for status, _ in before[0]} == {200}
    for path in [root, *root.rglob("*")]:
        if path.is_dir():
            (path / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
        else:
            shutil.copy(path, f"{path}.bak")
    assert answers() == before
    assert metric(server, "damaged_objects") == 0


def test_each_damaged_object_leaves_the_lists_whole_and_is_named_elsewhere(server, tmp_path):
    root, singles = tmp_path / "store", fill(server, tmp_path)
    whole = {path: data for path in sorted(root.rglob("*")) if (data := content_of(path))}
    chance = random.Random(14)
    for damaged, data in whole.items():
        job = re.match(r"jobs/([^/]+)", str(damaged.relative_to(root)))
        if job and job[1] not in ("done", "running"):  # the evaluation's job is one like "done"
            continue
        damaged.write_bytes(chance.choice([data[: len(data) // 2], chance.randbytes(len(data))]))
        for path in LISTS:
            reply = server.http.get(path)
            assert reply.status_code == 200, (damaged, path)
            assert path != "/metrics" or 'batchmill_up{service="store"} 1.0' in reply.text, damaged
            assert path != "/" or all(f">{name}<" in reply.text for name in ("done", "running")), (
                damaged
            )
        for path in (path for path in singles if (job[1] in path if job else "jobs/" not in path)):
            reply = server.http.get(path)
            if reply.status_code != 200:
                error = reply.json()["error"]
                assert error["code"] == "damaged_object", (damaged, path)
                assert damaged.name in error["message"], (damaged, path)
                assert str(root) not in error["message"]
        for path, data in whole.items():
            if content_of(path) != data:
                path.write_bytes(data)


def content_of(path: Path):
    return path.read_bytes() if path.is_file() else None


def test_a_damaged_schedule_is_shown_in_its_place(server):
    server.client.store.put("schedules/entries/nightly.json", b"{")
    for path in ("/", "/schedules"):
        assert "nightly.json is damaged" in server.http.get(path).text


def test_a_job_that_cannot_be_read_is_shown_and_can_be_cancelled(server, tmp_path):
    server.client.submit(prompts(2), id="lost")
    for copy in tmp_path.glob("store/jobs/lost/**/job.json"):
        copy.write_bytes(b"{")
    assert "jobs/lost/job.json is damaged" in server.http.get("/").text
    assert metric(server, "damaged_objects") == 1
    with pytest.raises(
        openai.InternalServerError, match=r"jobs/lost/job\.json is damaged"
    ) as raised:
        server.api.batches.retrieve("lost")
    assert raised.value.response.headers["x-should-retry"] == "false"

    assert server.api.batches.cancel("lost").status == "cancelled"
    assert server.http.get("/jobs/lost").status_code == 200
    assert metric(server, "damaged_objects") == 0


@pytest.mark.parametrize(
    ("length", "error"), [(9, httpx.HTTPStatusError), (1 << 20, httpx.TransportError)]
)
def test_a_changed_result_never_downloads_as_if_it_were_whole(server, tmp_path, length, error):
    answer_all(server.client, server.client.submit(prompts(3), id="done"), "y" * length)
    output = tmp_path / "store/jobs/done/output.jsonl"
    output.write_bytes(output.read_bytes().replace(b"yyy", b"yny", 1))
    for path in ("/v1/files/file-output-done/content", "/jobs/done/files/output.jsonl"):
        with pytest.raises(error):
            server.http.get(path).raise_for_status()
    with pytest.raises(httpx.HTTPError):
        server.http.get("/jobs/done/files/results.csv").raise_for_status()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"r1", b"r9")]
)
def test_a_damaged_upload_makes_no_batch(server, tmp_path, damage):
    file = server.upload(chat_lines(2))
    content = tmp_path / "store/files/contents" / file.id
    content.write_bytes(damage(content.read_bytes()))
    with pytest.raises(openai.APIStatusError, match="is damaged"):
        server.api.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    assert server.api.batches.list().data == []
    assert server.api.files.delete(file.id).deleted


def test_a_failing_webhook_shows_until_its_event_arrives(receiver, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.1")
    receiver.answer = lambda event: 400
    with in_thread(tmp_path) as server:
        client = server.client
        webhook.announce(client.store, client.settings, "evt_01", "schedule.skipped", {})
        assert metric(server, "webhook_failing_seconds") == 0
        Tick(client).run()
        assert eventually(lambda: metric(server, "webhook_failing_seconds")) < 600
        assert metric(server, "webhook_events_waiting") == 1
        assert (
            "The webhook is failing (status 400), and 1 event waits." in server.http.get("/").text
        )

        receiver.answer = lambda event: 204
        eventually(lambda: Tick(client).run() and not metric(server, "webhook_events_waiting"))
        assert metric(server, "webhook_failing_seconds") == 0
        assert "webhook is failing" not in server.http.get("/").text
