"""Priorities order a queue, starve nobody, and change no answer."""

import json
from collections import Counter
from pathlib import Path

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.schedules import editing, firing
from batchmill.jobs.state.lease import read_lease
from batchmill.worker.runner.priority import WEIGHTS, ClaimTurns, ModelTurn
from batchmill.worker.serving.backlog import Backlog
from testkit.echo import EchoServer
from testkit.evaluating import command, submit, write_suite
from testkit.fleet import check_answers, cli, folder_records, prompts, write_jsonl
from testkit.handwork import answer, claim
from testkit.running import running
from testkit.serving import CHAT, chat_lines, in_thread

LOW, NORMAL, HIGH = WEIGHTS.values()


class Recording(EchoServer):
    def __init__(self):
        super().__init__()
        self.loads, self.shares = [], []

    def load(self, model, give_up):
        self.loads.append(model.name)
        return super().load(model, give_up)

    def submit(self, key, request, seed, today, job="", share=1):
        self.shares.append(share)
        super().submit(key, request, seed, today, job, share)


def submit_with(client, priority, requests, **options):
    return client.submit(requests, options=JobOptions(priority=priority, **options))


def test_turns_at_claiming_follow_the_weights():
    turns, claims = ClaimTurns(), []
    for _ in range(210):
        claims.append(turns.order([LOW, NORMAL, HIGH])[0])
        turns.note_claim(claims[-1])
    counts = Counter(claims)
    assert claims[0] == HIGH and counts[HIGH] > 3 * counts[NORMAL] > 9 * counts[LOW]
    assert all(LOW in claims[at : at + 21] for at in range(180))


def test_the_backlog_is_shared_by_weight():
    backlog = Backlog(100)
    backlog.add(0, "normal", 100)
    assert (backlog.room("high", HIGH), backlog.room("low", LOW)) == (80, 20)
    backlog.add(1, "high", 1, HIGH)
    backlog.set_weight(1, 70)
    backlog.set_weight(0, 30)
    assert (backlog.room("high", HIGH), backlog.room("normal")) == (10, 0)


def test_a_model_s_turn_is_longer_against_a_lower_priority():
    turn = ModelTurn(loaded_at=0, load_seconds=2, waited=60)
    assert [turn.ends_at(NORMAL, weight) for weight in (HIGH, NORMAL, LOW)] == [2.5, 10, 240]


def test_a_late_high_job_gets_most_of_a_worker_and_an_early_low_one_some(client, monkeypatch):
    monkeypatch.setenv("ECHO_ROOM", "17")
    monkeypatch.setenv("ECHO_RATE", "400")
    requests = prompts(200)
    jobs = [submit_with(client, it, requests, shard_size=4) for it in ("low", "high")]
    server = Recording()
    with running(client, server) as until:
        until(lambda: all(client.status(job).is_finished for job in jobs))
    while_high_ran = server.shares[: 400 - server.shares[::-1].index(HIGH)]
    assert server.shares[0] == HIGH and 0 < while_high_ran.count(LOW) < 100
    for job in jobs:
        check_answers(list(client.results(job)), requests, date=client.status(job).date)


def test_models_load_in_order_of_priority(client):
    jobs = [submit_with(client, name, prompts(1, name)) for name in WEIGHTS]
    server = Recording()
    with running(client, server) as until:
        until(lambda: all(client.status(job).is_finished for job in jobs))
    assert server.loads == ["high", "normal", "low"]


def test_only_a_high_job_draws_a_second_worker_from_another_model(client):
    jobs = [submit_with(client, it, prompts(2, it), shard_size=1) for it in ("normal", "high")]
    leases = [[claim(client, job, n, 600, "another") for n in (0, 1)] for job in jobs]
    client.submit(prompts(1, "a", special={1: "!gate never"}))

    def holders():
        return [read_lease(client.store, lease.job, 1)[0].holder for _, lease in leases]

    server = Recording()
    with running(client, server) as until:
        until(lambda: server.shares)
        for _, lease in leases:  # the other worker keeps one shard of each
            lease.release(None, 0)
            lease.write()
        until(lambda: any(holders()))
        assert holders() == [None, "test"]


def test_every_way_in_takes_it_and_the_first_release_can_run_the_job(tmp_path):
    write_jsonl(source := tmp_path / "input.jsonl", prompts(2))
    with in_thread(tmp_path / "store") as server:
        client, at = server.client, ("--store", tmp_path / "store")
        command("submit", source, "--id", "cli", "--priority", "low", *at)
        upload = server.api.files.create(file=("a.jsonl", chat_lines(1)), purpose="batch")
        order = {"input_file_id": upload.id, "endpoint": CHAT, "completion_window": "24h"}
        assert server.api.batches.create(**order, extra_body={"priority": "low"}).priority == "low"
        draft = editing.draft("nightly", "0 2 * * *", "UTC", str(source), False)
        schedule = editing.add(client.store, draft, JobOptions(priority="low"))
        firing.run_now(client, "nightly")
        suite = Path(write_suite(tmp_path))
        suite.write_text(f'priority = "low"\n{suite.read_text()}')
        submit(client, str(suite))
        lease = claim(client, "cli")
        answer(lease, lease.unrecorded_lines()[:1])
        lease.release(None, 0)
        lease.write()
        client.cancel("cli")
        client.retry("cli")

        assert [job.priority for job in client.jobs()] == ["low"] * 5
        for job in client.jobs():
            stored = json.loads(client.store.get(f"jobs/{job.id}/job.json").data)
            assert (stored["format"], "priority" in stored["options"]) == (1, False)
        assert schedule.format == 2
        assert "default (low)" in command("list", *at).stdout
        with pytest.raises(Exception, match="'low', 'normal' or 'high'"):
            command("submit", source, "--priority", "urgent", *at)


def test_run_resumes_across_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("input.jsonl", prompts(3))
    assert cli("run", "input.jsonl", "--out", "out").returncode == 0
    before = folder_records("out")
    assert cli("run", "input.jsonl", "--out", "out", "--priority", "high").returncode == 0
    assert folder_records("out") == before and not (tmp_path / "out/previous").exists()
    assert json.loads((tmp_path / "out/manifest.json").read_text())["priority"] == "high"
