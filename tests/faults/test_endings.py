"""Jobs that are cancelled, expire, are deleted, or whose model is no good."""

import json

from testkit.fleet import codes, essence, folder_records, prompts
from testkit.services import eventually


def test_cancel_keeps_finished_work_and_retry_completes_it(fleet, trial, tmp_path):
    fleet.worker()
    fleet.await_progress(trial.id, 118)
    assert fleet.cli("results", trial.id, "--out", tmp_path / "early").returncode == 1
    assert fleet.cli("results", trial.id, "--out", tmp_path / "early", "--partial").returncode == 0
    assert len((tmp_path / "early/output.jsonl").read_text().splitlines()) == 118
    assert json.loads((tmp_path / "early/manifest.json").read_text())["status"] == "in_progress"

    assert fleet.cli("cancel", trial.id).returncode == 0
    cancelled = fleet.finish(trial.id)
    assert fleet.client.cancel(trial.id).status == "cancelled"
    assert codes(cancelled) == {
        7: "context_length_exceeded",
        120: "batch_cancelled",
        121: "invalid_json",
    }
    assert cancelled[119]["response"] is None

    fleet.open_gate("end")
    (fleet.hub / "revision").write_text("second")
    again = fleet.cli("retry", trial.id).stdout.strip()
    assert fleet.cli("wait", again).returncode == 3
    assert fleet.cli("results", again, "--out", tmp_path / "again").returncode == 0
    retried = folder_records(tmp_path / "again")
    assert essence(retried) == trial.quiet
    assert retried[:119] == cancelled[:119]


def test_a_cancelled_job_whose_worker_died_is_ended_by_tick(fleet, trial):
    worker = fleet.worker()
    fleet.await_progress(trial.id, 118)
    worker.kill()
    fleet.client.cancel(trial.id)

    fleet.start("tick", "--every", 0.3)
    assert essence(fleet.finish(trial.id))[:119] == trial.quiet[:119]
    assert fleet.client.status(trial.id).status == "cancelled"


def test_expiry_keeps_finished_work(fleet):
    fleet.worker().await_event("worker_started")
    job = fleet.submit(prompts(40, special={40: "!gate never"}), expires_in=3)
    records = fleet.finish(job)

    assert fleet.client.status(job).status == "expired"
    assert set(codes(records).values()) == {"batch_expired"}
    assert records[39]["error"]["retryable"]


def test_a_job_deleted_while_it_runs_leaves_nothing_and_frees_its_id(fleet, trial):
    worker = fleet.worker()
    fleet.await_progress(trial.id, 118)
    assert fleet.cli("delete", trial.id).returncode == 0
    eventually(lambda: worker.events("lease_lost") or worker.events("shard_handed_back"))
    eventually(lambda: not [key for key in fleet.s3.keys(fleet.store) if trial.id in key])

    assert len(fleet.finish(fleet.submit(prompts(2), id=trial.id))) == 2


def test_a_bad_model_fails_its_own_lines_and_no_others(fleet):
    models = ["echo", "missing", "broken", "forbidden", "nan"]
    requests = [it | {"model": models[n % 5]} for n, it in enumerate(prompts(500))]
    job = fleet.submit(requests)
    fleet.worker(BATCHMILL_MODELS="echo,missing,br*,nan")
    records = fleet.finish(job)

    found = {
        model: [record["error"] and record["error"]["code"] for record in records[n::5]]
        for n, model in enumerate(models)
    }
    assert set(found["echo"]) == {None}
    assert set(found["missing"]) == set(found["forbidden"]) == {"model_not_found"}
    assert set(found["broken"]) == {"model_load_failed"}
    assert (found["nan"].count("non_finite_logits"), found["nan"].count("batch_aborted")) == (
        16,
        84,
    )
    assert "BATCHMILL_MODELS" in records[3]["error"]["message"]
    assert fleet.client.status(job).status == "completed"


def test_a_run_of_failing_neighbours_does_not_stop_a_good_model(fleet):
    poisoned = dict.fromkeys(range(1, 41), "!fail non_finite_logits")  # these sort first
    job = fleet.submit(prompts(100, special=poisoned), shard_size=100)
    fleet.worker()
    assert codes(fleet.finish(job)) == dict.fromkeys(poisoned, "non_finite_logits")
