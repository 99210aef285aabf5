"""Redis, S3 and the model hub misbehave."""

import random
import time

import pytest

from batchmill.jobs.broker.queues import busy_key, queue_key
from testkit.fleet import codes, essence, prompts
from testkit.services import eventually

QUEUE = queue_key("default")
NO_POLLING = {"BATCHMILL_LEASE_SECONDS": 3600}  # only a Celery message can wake such a worker


def test_a_worker_takes_messages_again_after_its_task_ended_with_redis_down(fleet, trial):
    fleet.worker(**NO_POLLING)
    fleet.await_progress(trial.id)
    fleet.redis.kill()
    trial.ends_as_if_undisturbed()

    fleet.redis.start()
    assert essence(fleet.finish(fleet.submit(trial.requests))) == trial.quiet


def test_tick_rebuilds_a_flushed_queue_while_there_are_no_workers(fleet, trial):
    first = fleet.worker(ECHO_RATE=30, ECHO_ROOM=10)
    fleet.await_progress(trial.id)
    eventually(lambda: fleet.redis.client.llen(busy_key("default")) == 1)
    first.kill()
    fleet.redis.client.flushall()

    fleet.start("tick", "--every", 0.3)
    eventually(lambda: fleet.redis.client.llen(QUEUE) >= 3)
    eventually(lambda: fleet.redis.client.llen(busy_key("default")) == 0)
    fleet.worker()
    trial.ends_as_if_undisturbed()
    eventually(lambda: fleet.redis.client.llen(QUEUE) == 0)


def test_doubled_and_malformed_tasks_are_harmless(fleet, trial):
    workers = [fleet.worker(**NO_POLLING), fleet.worker(**NO_POLLING)]
    messages = fleet.redis.client.lrange(QUEUE, 0, -1)
    fleet.redis.client.lpush(QUEUE, *messages, *messages)
    trial.ends_as_if_undisturbed()
    assert sum(len(worker.events("shard_claimed")) for worker in workers) == 4

    eventually(lambda: fleet.redis.client.llen(QUEUE) == 0)
    fleet.redis.client.lpush(QUEUE, "not json", "[]", '{"input": "s3://a/b"}')
    assert essence(fleet.finish(fleet.submit(trial.requests))) == trial.quiet
    assert [worker.poll() for worker in workers] == [None, None]


@pytest.mark.long
def test_an_s3_outage_longer_than_a_lease_is_waited_out(fleet, trial):
    workers = [fleet.worker(ECHO_RATE=30), fleet.worker(ECHO_RATE=30)]
    for worker in workers:
        worker.await_event("worker_started")
    fleet.await_progress(trial.id)
    fleet.proxy.rule = lambda call: "drop"
    eventually(lambda: any(worker.events("checkpoint_delayed") for worker in workers))

    fleet.proxy.heal()
    trial.ends_as_if_undisturbed()


@pytest.mark.parametrize("fault", ["throttle", "lose_reply", "cut_body", "slow"])
def test_an_unreliable_s3_changes_nothing(fleet, trial, fault):
    dice = random.Random(fault)

    def misbehave(call):
        if dice.random() > 0.25:
            return None
        return time.sleep(0.25) or fault

    fleet.proxy.rule = misbehave if fault == "slow" else lambda _: dice.choice([fault, *[None] * 3])
    fleet.worker(ECHO_RATE=100)
    fleet.worker(ECHO_RATE=100)
    trial.ends_as_if_undisturbed()
    assert fleet.proxy.faults[fault] > 3


@pytest.mark.long
def test_workers_do_not_oust_each_other_for_ever_on_a_store_slower_than_a_lease(fleet):
    for worker in [fleet.worker(BATCHMILL_LEASE_SECONDS=0.2) for _ in range(2)]:
        worker.await_event("worker_started")
    fleet.proxy.rule = lambda call: time.sleep(0.25)
    assert codes(fleet.finish(fleet.submit(prompts(5)))) == {}


@pytest.mark.long
def test_a_full_store_holds_results_back_until_there_is_room(fleet, trial):
    worker = fleet.worker()
    fleet.proxy.rule = lambda it: "full" if it.method == "PUT" and "/records/" in it.path else None
    worker.await_event("checkpoint_delayed")
    assert fleet.completed(trial.id) == 0

    fleet.proxy.heal()
    trial.ends_as_if_undisturbed()


def test_a_store_that_ignores_conditional_writes_is_refused(fleet, tmp_path):
    fleet.proxy.rule = lambda call: "unconditional"
    (tmp_path / "input.jsonl").write_text('{"model": "echo", "prompt": "hi"}')
    for command in (["submit", tmp_path / "input.jsonl"], ["worker"], ["tick"]):
        done = fleet.cli(*command)
        assert (done.returncode, done.stdout) == (1, "")
        assert "ignores conditional writes" in done.stderr
    assert list(fleet.client.jobs()) == []


def test_a_hub_outage_makes_the_job_wait_and_say_why(fleet, trial):
    (fleet.hub / "down").touch()
    worker = fleet.worker(BATCHMILL_LEASE_SECONDS=0.8)
    eventually(lambda: len(worker.events("shard_handed_back")) > 4)
    status = fleet.client.status(trial.id)
    assert status.waiting_reason.endswith("The model hub cannot be reached.")
    assert (status.status, status.error_counts) == ("in_progress", {"invalid_json": 1})

    (fleet.hub / "down").unlink()
    trial.ends_as_if_undisturbed()
    assert fleet.client.status(trial.id).waiting_reason is None


def test_a_branch_that_moves_mid_job_does_not_move_the_job(fleet, trial):
    first = fleet.worker(ECHO_RATE=30)
    fleet.await_progress(trial.id)
    first.terminate()
    first.wait(60)
    (fleet.hub / "revision").write_text("second")

    fleet.worker()
    trial.ends_as_if_undisturbed()
    later = fleet.submit(prompts(1))
    fleet.finish(later)
    revisions = [fleet.client.status(job).provenance[0].revision for job in (trial.id, later)]
    assert revisions == ["first", "second"]
