"""Why a job waits, as each way of looking at it says."""

import json
import sys
import time
from unittest.mock import Mock

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.execution.waiting import wait_for_report
from batchmill.jobs.state import catalog, heartbeat, transitions
from batchmill.jobs.state.lease import Report
from batchmill.jobs.state.manifest import read_current_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.store.claim import TimedClaim
from testkit.echo import EchoServer
from testkit.evaluating import answer_job, command, doubler, submit, write_suite
from testkit.fleet import prompts
from testkit.handwork import announce, answer, claim
from testkit.running import running
from testkit.serving import in_thread

NO_WORKER = "No worker serves the queue 'default': start one with `batchmill worker`."


def reason(client, job):
    return client.status(job).waiting_reason


def hand_back(client, job, why, pause, shard=0):
    lease = claim(client, job, shard)
    lease.release(why, pause)
    lease.write()


def test_every_view_names_the_queue_that_has_no_worker(tmp_path):
    advice = "`batchmill worker --queue gpu`"
    with in_thread(tmp_path) as server:
        client, at = server.client, ("--store", tmp_path)
        job = client.submit(prompts(1), options=JobOptions(queue="gpu"))
        announce(client, queue="default")
        with pytest.raises(TimeoutError) as timeout:
            client.wait(job, timeout=0)
        views = [
            str(timeout.value),
            command("status", job, *at).stdout,
            json.loads(command("status", job, "--json", *at).stdout)["waiting_reason"],
            command("list", *at).stdout,
            command("workers", *at).stderr,
            server.api.batches.retrieve(job).waiting_reason,
            *(server.http.get(path).text for path in ("/", f"/jobs/{job}", "/workers")),
        ]
        assert [advice in view for view in views] == [True] * 9
        announce(client, queue="gpu")
        assert reason(client, job) is None


def test_a_job_that_needs_no_fleet_is_not_told_of_workers(client):
    job = catalog.load(client.store, client.submit(prompts(1)))
    reader = ProgressReader(client.store, job)
    assert read_current_manifest(client.store, reader).waiting_reason is None


def test_the_workers_may_be_too_old_too_narrow_or_busy(client):
    job = client.submit(prompts(1), options=JobOptions(kv_dtype="int8"))
    announce(client, reads_format=1)
    assert "needs a later release" in reason(client, job)
    announce(client, may_load=["Qwen/*"])
    assert "may load echo: see their BATCHMILL_MODELS" in reason(client, job)
    announce(client, jobs=["a", "b", "c", "d", job])
    assert reason(client, job).endswith("are busy with a, b, c and 1 more.")
    announce(client)
    assert reason(client, job) is None


def test_an_old_reason_never_hides_a_present_one(client):
    job = client.submit(prompts(3), options=JobOptions(shard_size=1))
    hand_back(client, job, "The hub is down.", pause=0)
    assert reason(client, job) == f"{NO_WORKER} Earlier: The hub is down."
    announce(client, jobs=["other"])
    assert reason(client, job).endswith("busy with other. Earlier: The hub is down.")
    hand_back(client, job, "The disk is full.", pause=60, shard=1)
    assert reason(client, job) == "The disk is full."

    lease = claim(client, job, shard=2)
    lease.report(Report(awaited="load"))
    lease.write()
    assert reason(client, job) == "The model echo is loading. Earlier: The disk is full."
    lease.report(Report())
    lease.write()
    assert reason(client, job) is None


def test_damage_and_a_missing_worker_are_both_named(client):
    job = client.submit(prompts(2), options=JobOptions(shard_size=1))
    lease = claim(client, job)
    lease.block("Shard 0 is damaged.", 60)
    lease.write()
    assert reason(client, job) == f"{NO_WORKER} Shard 0 is damaged."
    lease = claim(client, job, shard=1)
    answer(lease, lease.unrecorded_lines())
    assert reason(client, job) == "Shard 0 is damaged."


def test_a_report_does_not_outlive_its_claim(client):
    job = client.submit(prompts(1))
    lease = claim(client, job)
    lease.report(Report(awaited="load"))
    taken = lease.state.model_copy(update={"token": "of a release that keeps the field"})
    client.store.put(lease.job.lease_key(0), taken.encode())
    assert reason(client, job) is None


def test_a_worker_says_when_it_loads_a_model_or_first_finishes_another(client, tmp_path):
    class SlowToLoad(EchoServer):
        def load(self, model, give_up):
            while not ((tmp_path / model.name).exists() or give_up()):
                time.sleep(0.01)
            return super().load(model, give_up)

    first = client.submit(prompts(1, "a", special={1: "!gate end"}))
    server = SlowToLoad()
    server._hub = tmp_path
    with running(client, server, checkpoint_seconds=0.05) as until:
        until(lambda: reason(client, first) == "The model a is loading.")
        (tmp_path / "a").touch()
        until(lambda: reason(client, first) is None)
        second = client.submit(prompts(1, "b"))
        until(lambda: "load b once it has finished" in (reason(client, second) or ""))
        (tmp_path / "end").touch()
        until(lambda: reason(client, second) == "The model b is loading.")


def test_a_cancelled_job_names_the_worker_that_holds_it_up(client):
    job = client.submit(prompts(2), options=JobOptions(shard_size=1))
    hand_back(client, job, "The hub is down.", pause=60)
    claim(client, job, shard=1)
    manifest = client.cancel(job)
    assert manifest.status == "cancelling"
    assert "still held by test" in manifest.waiting_reason and "hub" not in manifest.waiting_reason


def test_a_job_whose_files_nobody_writes_says_who_would(client):
    job = client.submit(prompts(1))
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    assert reason(client, job).endswith("be written. No worker is running: run `batchmill tick`.")

    progress, assembler = ProgressReader(client.store, lease.job).snapshot(), TimedClaim(60)
    transitions.claim_assembly(client.store, progress, assembler, force=False)
    assert (client.status(job).status, reason(client, job)) == ("finalizing", None)
    transitions.extend_assembly(client.store, lease.job, assembler, time.time() - 1)
    announce(client, queue="another")
    assert reason(client, job).endswith("has stopped. The next tick will do it.")


def test_a_list_reads_the_heartbeats_once(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "living", reads := Mock(wraps=heartbeat.living))
    with in_thread(tmp_path) as server:
        for _ in range(12):
            server.client.submit(prompts(1))
        assert [job.waiting_reason for job in server.client.jobs()] == [NO_WORKER] * 12
        assert reads.call_count == 1
        server.http.get("/")
        assert reads.call_count <= 4  # for the unfinished jobs, the list, and the tiles


def test_an_evaluation_says_which_step_it_waits_for(tmp_path):
    with in_thread(tmp_path / "store") as server:
        client, at = server.client, ("--store", tmp_path / "store")
        run = submit(client, write_suite(tmp_path))

        def views():
            with pytest.raises(Exception, match="has not ended") as refusal:
                command("report", run, *at)
            listed = json.loads(command("report", "--json", *at).stdout)[0]["waiting_reason"]
            page = server.http.get("/evaluations").text
            return [str(refusal.value), listed, command("report", *at).stdout, page]

        assert all("`batchmill worker`" in view for view in views())
        answer_job(client, run, doubler())
        client.cancel(run)
        assert all("yet to be scored. No worker is running" in view for view in views())
        client.delete(run)
        assert all("Its job was deleted" in view for view in views())


def test_whoever_waits_for_an_evaluation_hears_of_a_dead_submitter(client, tmp_path, monkeypatch):
    monkeypatch.setattr(queued, "_submit_job", Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        submit(client, write_suite(tmp_path), "run")
    with pytest.raises(SystemExit, match="Its job is being submitted"):
        wait_for_report(client, "run", Mock(), on_reason=sys.exit)
