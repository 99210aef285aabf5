"""Workers that die, pause, or are told to go."""

import signal
import threading
import time

import pytest

from batchmill.jobs.broker.queues import busy_key, queue_key
from testkit.fleet import codes, essence, prompts, quiet_run
from testkit.services import eventually


def test_a_killed_worker_loses_nothing_that_it_checkpointed(fleet, trial):
    first = fleet.worker(ECHO_RATE=60)
    fleet.await_progress(trial.id, 20)
    first.kill()
    first.wait()
    kept = {record["line"]: record for record in fleet.client.results(trial.id, partial=True)}

    fleet.worker()
    trial.ends_as_if_undisturbed()
    assert len(kept) > 20
    assert all(kept.get(it["line"], it) == it for it in fleet.client.results(trial.id))


def test_answers_are_checkpointed_while_their_shard_is_still_open(fleet):
    job = fleet.submit(prompts(10, special={10: "!gate never"}))
    fleet.worker(BATCHMILL_LEASE_SECONDS=3600)
    fleet.await_progress(job, 9)


def test_sigterm_checkpoints_and_hands_back_at_once(fleet, trial):
    never = {"BATCHMILL_LEASE_SECONDS": 3600, "BATCHMILL_CHECKPOINT_SECONDS": 3600}
    first = fleet.worker(**never)
    eventually(lambda: len(first.events("shard_done")) == 3)
    before = fleet.completed(trial.id)
    first.terminate()

    assert first.wait(60) == 0
    assert fleet.completed(trial.id) > before
    assert fleet.redis.client.llen(queue_key("default")) == 1
    assert fleet.redis.client.llen(busy_key("default")) == 0
    second = fleet.worker(**never)
    trial.ends_as_if_undisturbed()
    assert [claim["attempt"] for claim in second.events("shard_claimed")] == [1]


@pytest.mark.long
def test_sigterm_ends_a_worker_whose_store_and_redis_hang(fleet, trial):
    first = fleet.worker()
    fleet.await_progress(trial.id)
    is_over = threading.Event()
    fleet.proxy.rule = lambda call: is_over.wait() and "drop"
    fleet.redis.client.client_pause(10_500)
    first.terminate()

    assert first.wait(10) == 0  # as docs/guarantees.md promises
    is_over.set()
    fleet.proxy.heal()
    fleet.worker()
    trial.ends_as_if_undisturbed()


def test_a_paused_worker_that_wakes_late_changes_nothing(fleet, trial):
    sleeper = fleet.worker(ECHO_RATE=30)
    fleet.await_progress(trial.id)
    sleeper.send_signal(signal.SIGSTOP)
    other = fleet.worker()
    trial.ends_as_if_undisturbed()
    other.await_event("job_ended")
    folder = f"{fleet.store}/jobs/{trial.id}"
    before = {key: fleet.s3.get(f"{folder}/{key}") for key in fleet.s3.keys(folder)}

    sleeper.send_signal(signal.SIGCONT)
    sleeper.await_event("lease_lost")
    sleeper.terminate()
    sleeper.wait(60)
    assert {key: fleet.s3.get(f"{folder}/{key}") for key in fleet.s3.keys(folder)} == before


def test_a_worker_that_dies_while_assembling_is_replaced(fleet, trial):
    first = fleet.worker()

    def kill_between_the_files(call):
        if call.method == "PUT" and call.path.endswith("/errors.jsonl"):
            first.kill()
            return "drop"
        return None

    fleet.proxy.rule = kill_between_the_files
    fleet.open_gate("end")
    assert first.wait(120) == -signal.SIGKILL
    assert fleet.client.status(trial.id).status == "finalizing"
    assert f"jobs/{trial.id}/manifest.json" not in fleet.s3.keys(fleet.store)

    fleet.proxy.heal()
    fleet.start("tick", "--every", 0.3)
    trial.ends_as_if_undisturbed()


def _replace_workers_until_it_ends(fleet, job):
    deaths = 0
    while fleet.worker("--exit-when-idle", 0, BATCHMILL_LEASE_SECONDS=0.6).wait(120):
        deaths += 1
        assert deaths < 20
    return fleet.finish(job), deaths


@pytest.mark.long
def test_only_the_line_that_kills_every_worker_fails(fleet, tmp_path):
    job = fleet.submit(prompts(24, special={3: "topic 3 !", 17: "!kill"}), shard_size=24)
    records, _ = _replace_workers_until_it_ends(fleet, job)

    assert codes(records) == {17: "engine_crashed"}
    assert records[16]["error"]["retryable"]
    quiet = quiet_run(prompts(24, special={3: "topic 3 !"}), tmp_path / "quiet")
    assert essence(records[:16] + records[17:]) == quiet[:16] + quiet[17:]


def test_a_model_that_kills_whoever_loads_it_does_not_loop_for_ever(fleet):
    job = fleet.submit(prompts(3, model="deadly"))
    fleet.die_holding(job, times=11)
    records, deaths = _replace_workers_until_it_ends(fleet, job)

    assert deaths == 1
    assert codes(records) == dict.fromkeys([1, 2, 3], "batch_aborted")


def test_workers_that_die_for_other_reasons_fail_no_line(fleet, trial):
    fleet.die_holding(trial.id, times=8)
    worker = fleet.worker()
    trial.ends_as_if_undisturbed()
    assert 9 in [claim["attempt"] for claim in worker.events("shard_claimed")]


def test_a_worker_outwaits_a_dead_worker_s_lease_before_it_counts_as_idle(fleet, trial):
    first = fleet.worker(BATCHMILL_LEASE_SECONDS=4)
    fleet.await_progress(trial.id)
    first.kill()
    fleet.open_gate("end")
    killed_at = time.time()

    assert fleet.worker("--exit-when-idle", 0).wait(120) == 0
    assert fleet.client.status(trial.id).timing.finished_at > killed_at
    trial.ends_as_if_undisturbed()
