"""Lists of jobs and of workers, and the queue that a command is given."""

import json
import time

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.errors import UsageError
from batchmill.jobs.server.admission import parse_aliases
from testkit.evaluating import command
from testkit.fleet import prompts
from testkit.handwork import announce, answer_all, claim


@pytest.fixture
def jobs(client, monkeypatch):
    monkeypatch.setenv("BATCHMILL_STORE", client.store.address)
    teams = {"done": "a", "dropped": "a", "dropping": "b", "early": "a", "late": "b"}
    for name, team in teams.items():
        queue = "z" if name == "early" else "default"
        options = JobOptions(queue=queue, metadata={"team": team, "kind": "x=y"})
        client.submit(prompts(1), id=name, options=options)
    answer_all(client, "done")
    claim(client, "dropping")
    client.cancel("dropping")
    client.cancel("dropped")  # it has ended, and is still in the index of active jobs


def listed(*flags):
    return [job["id"] for job in json.loads(command("list", "--json", *flags).stdout)]


def test_jobs_are_filtered_by_status_and_metadata(client, jobs):
    assert listed("--status", "unfinished") == ["late", "early", "dropping"]
    assert listed("--status", "in_progress", "--after", "late") == ["early"]
    assert listed("--status", "completed,cancelled") == ["dropped", "done"]
    assert listed("--status", "completed", "--status", "cancelling") == ["dropping", "done"]
    assert listed("--metadata", "team=a", "--limit", 2) == ["early", "dropped"]
    assert listed("--metadata", "team=b", "--metadata", "kind=x=y") == ["late", "dropping"]
    assert listed("--metadata", "team=a", "--metadata", "kind=z") == []
    found = client.jobs(status="in_progress", metadata={"team": "a"})
    assert [job.id for job in found] == ["early"]
    dead_letters.set_aside(client.store, "token", time.time(), "refused", "Why.", b"")
    assert listed("--status", "rejected") == ["refused"]
    assert listed("--status", "completed,rejected") == ["done", "refused"]
    assert listed("--status", "completed") == ["done"]
    with pytest.raises(UsageError, match="one key two values"):
        listed("--metadata", "team=a", "--metadata", "team=b")
    with pytest.raises(UsageError, match="'running' is not a status: use in_progress"):
        client.jobs(status="running")


def test_unfinished_jobs_are_listed_without_a_look_at_retired_ones(client, jobs, monkeypatch):
    touched = []
    for name in ("get", "entries"):

        def spy(key, *rest, call=getattr(client.store, name)):  # noqa: B008
            touched.append(key)
            return call(key, *rest)

        monkeypatch.setattr(client.store, name, spy)
    assert len(list(client.jobs(status=["in_progress", "cancelling"]))) == 3
    assert "jobs/late/job.json" in touched
    assert not [key for key in touched if key.startswith(("jobs/done/", "index/created"))]


def test_workers_shows_the_living(client, jobs):
    assert "No worker is running" in command("workers").stderr
    announce(client, model="a/b\x1b[2J", jobs=["late"], shards=1, warnings=["It is slow."])
    announce(client, name="dead-1-abcd", queue="z", until=0)
    (worker,) = json.loads(command("workers", "--json").stdout)
    assert (worker["queue"], worker["jobs"]) == ("default", ["late"])
    shown = command("workers")
    _, row, warning = shown.stdout.splitlines()
    assert row.split()[:4] == [worker["name"], "default", "busy", "a/b"] and "\x1b" not in row
    assert warning.endswith("It is slow.") and "--queue z" in shown.stderr


@pytest.mark.parametrize(
    "words", ["worker", "serve", "submit x", "validate x", "schedule add n x --cron @daily"]
)
def test_a_second_queue_is_refused(jobs, words):
    with pytest.raises(UsageError, match="both 'urgent' and 'default'"):
        command(*words.split(), "--queue", "urgent", "--queue", "default")


def test_an_alias_with_two_queues_is_refused(client):
    with pytest.raises(UsageError, match="twice"):
        parse_aliases(["a=b/c,queue=x,queue=y"], "default", client.settings)
