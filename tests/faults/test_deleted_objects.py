"""Something outside Batchmill deletes part of an unfinished job."""

import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.results import assembly
from batchmill.jobs.state import catalog
from testkit.fleet import cli, codes, folder_records, prompts, write_jsonl
from testkit.handwork import answer, answer_all, claim
from testkit.services import eventually


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path / "store")


def delete_first(client, job, folder):
    """Returns the key and the content."""
    key = next(client.store.entries(catalog.load(client.store, job).work_key(folder))).key
    data = client.store.get(key).data
    client.store.delete(key)
    return key, data


def test_a_deleted_shard_is_named_and_holds_up_no_other_until_it_is_restored(fleet):
    job = fleet.submit(prompts(30), shard_size=10)
    key, data = delete_first(fleet.client, job, "shards/")
    fleet.worker()
    fleet.await_progress(job, 20)
    eventually(lambda: f"{key} has been deleted" in (fleet.client.status(job).waiting_reason or ""))

    fleet.client.store.put(key, data)
    records = fleet.finish(job)
    assert (len(records), codes(records), fleet.client.status(job).waiting_reason) == (30, {}, None)


def test_an_unfinished_shard_whose_checkpoint_is_deleted_runs_again(fleet):
    job = fleet.submit(prompts(10))
    lease = claim(fleet.client, job, seconds=0)
    for _ in range(2):
        answer(lease, lease.unrecorded_lines()[:3])
    delete_first(fleet.client, job, "records/")
    assert len(list(fleet.client.results(job, partial=True))) == 3

    fleet.worker()
    records = fleet.finish(job)
    assert (len(records), codes(records)) == (10, {})


def test_the_lines_of_a_finished_shards_deleted_checkpoint_fail_and_retry(client, tmp_path):
    job = client.submit([*prompts(8), "{"], options=JobOptions(shard_size=4))
    lease = claim(client, job)
    lost, kept = lease.unrecorded_lines()[:3], lease.unrecorded_lines()[3:]
    answer(lease, lost)
    delete_first(client, job, "records/")
    answer(lease, kept)

    manifest = client.download(answer_all(client, job), tmp_path / "out")
    failures = {line.number: "batch_aborted" for line in lost} | {9: "invalid_json"}
    assert codes(folder_records(tmp_path / "out")) == failures
    assert (manifest.status, manifest.usage.prompt_tokens) == ("completed", 5 * 3)

    manifest = client.download(answer_all(client, client.retry(job)), tmp_path / "again")
    assert codes(folder_records(tmp_path / "again")) == {9: "invalid_json"}
    assert manifest.usage.prompt_tokens == 8 * 3


def test_the_counts_match_the_files_though_deleting_goes_on(client, tmp_path, monkeypatch):
    job = client.submit(prompts(8), options=JobOptions(shard_size=4))
    for shard in range(2):
        lease = claim(client, job, shard)
        answer(lease, lease.unrecorded_lines())
    delete_first(client, job, "records/")
    write_files = assembly._write_files

    def write_and_lose_the_other(*arguments):
        files = write_files(*arguments)
        delete_first(client, job, "records/")
        return files

    monkeypatch.setattr(assembly, "_write_files", write_and_lose_the_other)
    manifest = client.download(answer_all(client, job), tmp_path / "out")
    assert manifest.files["output.jsonl"].lines == manifest.request_counts.completed == 4
    assert manifest.error_counts == {"batch_aborted": 4}


@pytest.mark.parametrize(
    ("folder", "code"), [("shards/", "invalid_json"), ("records/", "input_lost")]
)
def test_a_job_that_has_lost_input_can_be_cancelled_with_a_record_for_each_line(
    client, tmp_path, folder, code
):
    job = client.submit([*prompts(8), "{"], options=JobOptions(shard_size=4))
    delete_first(client, job, folder)
    lease = claim(client, job, shard=1)
    answer(lease, lease.unrecorded_lines())
    assert client.download(job, tmp_path / "out", partial=True).files["output.jsonl"].lines == 4

    assert client.cancel(job).error_counts == {"batch_cancelled": 4, code: 1}
    client.download(job, tmp_path / "out")
    ids = [record["custom_id"] for record in folder_records(tmp_path / "out")]
    assert ids == [*(f"r{line}" for line in range(1, 9)), None]


def test_run_starts_afresh_if_its_folder_has_lost_a_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    command = "run", write_jsonl(tmp_path / "in.jsonl", prompts(3)), "--out", tmp_path / "out"
    (tmp_path / "down").touch()
    assert cli(*command).returncode == 1
    (tmp_path / "down").unlink()
    next(tmp_path.glob("out/.batchmill/jobs/*/work/*/shards/*")).unlink()
    assert cli(*command).returncode == 0
    assert len(folder_records(tmp_path / "out")) == 3
