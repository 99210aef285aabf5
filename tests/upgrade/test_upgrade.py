"""Today's code opens what each earlier release wrote, and finishes its work."""

import json
from pathlib import Path

import pytest

from batchmill.jobs import Client
from testkit.evaluating import command
from testkit.fleet import DATE, FILES, check_answers, cli, codes, folder_records
from testkit.releases import RELEASES, unpack
from testkit.serving import CHAT, in_thread


@pytest.fixture(autouse=True, params=RELEASES)
def release(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHMILL_STORE", "store")
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    (tmp_path / "end").touch()


def requests_in(name):
    return [
        line if line == "{" else json.loads(line)
        for line in Path(name).read_text().split("\n")[:-1]
    ]


def checkpointed(store):
    """Read from the files themselves, in the first release's layout."""
    rows = (row for it in Path(store).glob("work/*/records/*") for row in it.open())
    return sorted((json.loads(row.split("\t", 2)[2]) for row in rows), key=lambda it: it["line"])


def fetched(client, job):
    client.download(job, f"fetched/{job}")
    return folder_records(f"fetched/{job}")


def test_what_had_ended_reads_as_it_was():
    client = Client()
    stored = {name: Path("store/jobs/finished", name).read_bytes() for name in FILES}
    assert {job.id: job.status for job in client.jobs()} == {
        **dict.fromkeys(["finished", "scored"], "completed"),
        **dict.fromkeys(["half", "untouched", "unscored"], "in_progress"),
    }
    check_answers(fetched(client, "finished"), requests_in("finished.jsonl"))
    assert {name: Path("fetched/finished", name).read_bytes() for name in FILES} == stored

    written = json.loads(Path("report/report.json").read_text())
    shown = json.loads(command("report", "scored", "--json").stdout)
    assert shown["results"] == written["results"]
    assert command("compare", "report", "scored").exit_code == 0


def test_unfinished_work_ends_with_the_right_records():
    client = Client()
    kept = checkpointed("store/jobs/half")
    assert len(kept) == 39
    assert list(client.results("half", partial=True)) == kept
    retry = client.retry("finished")
    with in_thread("store") as caller:
        (upload,) = caller.api.files.list(purpose="batch")
        assert caller.api.files.content(upload.id).read() == Path("upload.jsonl").read_bytes()
        order = {"input_file_id": upload.id, "endpoint": CHAT, "completion_window": "24h"}
        batch = caller.api.batches.create(**order).id

    for arguments in (["tick"], ["worker", "--exit-when-idle", 0], ["tick"]):
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr

    half = fetched(client, "half")
    check_answers(half, requests_in("half.jsonl"), job_seed=7)
    assert codes(half) == {41: "invalid_json"}
    assert [record for record in half if record["line"] not in (9, 40)] == kept

    before, after = fetched(client, "finished"), fetched(client, retry)
    assert [old == new for old, new in zip(before, after, strict=True)].count(False) == 1
    assert before[2]["id"] != after[2]["id"]  # the retryable failure ran again

    (schedule,) = json.loads(command("schedule", "list", "--json").stdout)
    (fired,) = schedule["runs"]
    sources = {"untouched": "nightly.jsonl", fired["id"]: "nightly.jsonl", batch: "upload.jsonl"}
    for job, source in sources.items():
        records = fetched(client, job)
        assert not codes(records)
        manifest = client.status(job)
        check_answers(records, requests_in(source), manifest.seed, manifest.date)

    reports = [json.loads(command("report", it, "--json").stdout) for it in ("scored", "unscored")]
    assert reports[0]["results"][0]["scores"] == reports[1]["results"][0]["scores"]


@pytest.mark.parametrize(
    "flags", ["--shard-size 10", "--device cpu --backend cpu --dtype float32 --model echo"]
)
def test_a_half_done_run_resumes(flags):
    (job,) = Path("out/.batchmill/jobs").iterdir()
    kept = checkpointed(job)
    done = cli("run", "half.jsonl", "--out", "out", "--date", DATE, *flags.split())

    assert done.returncode == 3, done.stderr
    records = folder_records("out")
    check_answers(records, requests_in("half.jsonl"))
    assert [record for record in records if record["line"] not in (9, 40)] == kept
    assert not Path("out/previous").exists()
