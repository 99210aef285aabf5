import json
import os
import threading
import time

import openai
import pytest

from batchmill.jobs import BatchmillError, Client
from batchmill.jobs.tick import Tick
from batchmill.jobs.webhooks import webhook
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.services import eventually
from testkit.webhooks import SECRET


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(webhook, "_QUICK_PAUSES_SECONDS", (0.01, 0.01), raising=False)


def tick(client):
    """A tick, with the calls that it leaves running."""
    done = Tick(client).run()
    eventually(lambda: all(thread.name != "webhook" for thread in threading.enumerate()))
    return done


def waiting(client):
    return [entry.key for entry in client.store.entries("outbox/")]


def announce(client, number, kind="schedule.skipped"):
    webhook.announce(client.store, client.settings, f"evt_{number:016x}", kind, {"id": number})
    return f"outbox/evt_{number:016x}.json"


def test_the_openai_client_verifies_the_event(receiver, tmp_path):
    client = Client(tmp_path)
    job = answer_all(client, client.submit(prompts(2)))
    Tick(client).run()

    ((_, headers, body),) = receiver.calls
    webhooks = openai.OpenAI(api_key="unused").webhooks
    event = webhooks.unwrap(body, headers, secret=SECRET)
    assert (event.type, event.data.id) == ("batch.completed", job)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        webhooks.unwrap(body + b" ", headers, secret=SECRET)


def test_later_ticks_retry_until_it_arrives_and_follow_no_redirect(receiver, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.2")
    receiver.statuses = [500, 302, 429, 503]
    client = Client(tmp_path)
    client.cancel(client.submit(prompts(2)))
    eventually(lambda: not tick(client).troubles and not waiting(client))
    tick(client)

    assert [path for path, _, _ in receiver.calls] == ["/hook"] * 5
    assert len({body for _, _, body in receiver.calls}) == 1
    assert receiver.events[0]["type"] == "batch.cancelled"


def test_an_address_without_a_secret_is_refused(receiver, monkeypatch, tmp_path):
    monkeypatch.delenv("BATCHMILL_WEBHOOK_SECRET")
    with pytest.raises(BatchmillError, match="BATCHMILL_WEBHOOK_SECRET"):
        Client(tmp_path)


def test_events_that_fail_do_not_delay_a_newer_one(receiver, tmp_path):
    client = Client(tmp_path)
    receiver.answer = lambda event: 204 if event["data"]["id"] == 99 else 400
    failing = [announce(client, number) for number in range(20)]
    announce(client, 99)
    assert tick(client).counts["webhooks"] == 1
    assert waiting(client) == failing


def test_a_new_event_passes_a_long_backlog_of_calls_that_hang(receiver, tmp_path, monkeypatch):
    monkeypatch.setattr("batchmill.jobs.webhooks.outbox._READ_AT_EACH_END", 10)
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "0.001")
    client = Client(tmp_path)
    receiver.answer = lambda event: 500
    backlog = [announce(client, number) for number in range(30)]
    eventually(lambda: tick(client) and len({it["id"] for it in receiver.events}) == 30)
    released = threading.Event()
    receiver.answer = lambda event: 204 if event["data"]["id"] > 90 or released.wait(60) else 500
    try:
        for number in (98, 99):  # the second finds the first tick's retries still hanging
            receiver.calls.clear()
            announce(client, number)
            Tick(client).run()
            assert number in [event["data"]["id"] for event in receiver.events[:9]]
            assert eventually(lambda: waiting(client) == backlog)
    finally:
        released.set()
    eventually(lambda: tick(client) and not waiting(client))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"skipped", b"skopped")],
    ids=["cut", "emptied", "changed"],
)
def test_a_damaged_event_stops_no_other_and_is_dropped_in_time(receiver, tmp_path, damage):
    client = Client(tmp_path)
    damaged = tmp_path / announce(client, 1)
    damaged.write_bytes(damage(damaged.read_bytes()))
    announce(client, 2)
    (trouble,) = tick(client).troubles
    assert f"{damaged.name} is damaged" in trouble
    assert [event["data"]["id"] for event in receiver.events] == [2]

    os.utime(damaged, (0, time.time() - 4 * 86_400))
    tick(client)
    assert (waiting(client), tick(client).troubles) == ([], [])


def test_the_damaged_event_of_a_job_is_made_again_from_its_manifest(receiver, tmp_path):
    client = Client(tmp_path)
    receiver.statuses = [500] * 3
    client.cancel(client.submit(prompts(2)))
    tick(client)
    (key,) = waiting(client)
    client.store.put(key, b"{")
    assert (tick(client).troubles, waiting(client)) == ([], [])
    first, *_, again = ({**event, "created_at": None} for event in receiver.events)
    assert (again, len(receiver.events)) == (first, 4)


def test_stray_files_and_a_later_releases_events_are_left_alone(receiver, tmp_path):
    client = Client(tmp_path)
    key = announce(client, 2)
    others = {
        "outbox/Thumbs.db": b"\xd0\xcf",
        "outbox/a/b.json": b"{}",
        "outbox/evt_01.json": b'{"format": 2}',
        f"{key}.bak": client.store.get(key).data,
    }
    for name, data in others.items():
        client.store.put(name, data)
    assert tick(client).troubles == []
    assert (len(receiver.calls), waiting(client)) == (1, sorted(others))


def test_an_event_put_off_by_a_wrong_clock_is_sent(receiver, tmp_path):
    client = Client(tmp_path)
    key = announce(client, 1)
    letter = json.loads(client.store.get(key).data) | {"attempts": 1, "next_at": time.time() + 1e6}
    client.store.put(key, json.dumps(letter).encode())
    tick(client)
    assert (len(receiver.calls), waiting(client)) == (1, [])
