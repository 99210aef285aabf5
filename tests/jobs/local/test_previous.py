"""`run --out DIR` when DIR holds answers already."""

import json
import os
import shutil
import signal
import subprocess
from itertools import count
from pathlib import Path

import pytest

from batchmill.jobs import Client, launch
from testkit import echo
from testkit.evaluating import command, doubler, evaluate, write_suite
from testkit.fleet import (
    DATE,
    FILES,
    check_answers,
    cli,
    codes,
    folder_records,
    prompts,
    write_jsonl,
)
from testkit.releases import RELEASES, unpack
from testkit.services import eventually


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    write_jsonl("input.jsonl", prompts(5))


def run(*options, input="input.jsonl"):
    return cli("run", input, "--out", "out", "--date", DATE, *options)


def files_in(folder):
    return {name: Path(folder, name).read_bytes() for name in FILES}


def id_in(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["id"]


def set_aside():
    return sorted(path.name for path in Path("out").glob("previous/*"))


def test_a_mistyped_model_destroys_nothing_and_the_first_command_finds_its_answers():
    run()
    first, files = id_in("out"), files_in("out")
    mistyped = run("--model", "missing")
    assert mistyped.returncode == 1
    assert f"out/previous/{first}" in mistyped.stderr
    assert files_in(f"out/previous/{first}") == files

    assert "previous" not in run().stderr  # the failed job has no answers to keep
    assert files_in("out") == files
    assert not Path("out/previous").exists()


def test_a_trial_keeps_a_half_done_job_which_then_resumes():
    unpack(RELEASES[0], ".")
    (half,) = Client("out/.batchmill").jobs()
    kept = list(Client("out/.batchmill").results(half.id, partial=True))
    assert run().returncode == 0
    trial, files = id_in("out"), files_in("out")
    answers = Path(f"out/previous/{half.id}/output.jsonl").read_text().splitlines()
    assert list(map(json.loads, answers)) == kept[:-1]

    Path("end").touch()
    assert run("--shard-size", 10, input="half.jsonl").returncode == 3
    assert [it for it in folder_records("out") if it["line"] not in (9, 40)] == kept
    assert set_aside() == [trial]
    assert files_in(f"out/previous/{trial}") == files


def test_only_overwrite_discards_answers_and_only_another_job_s():
    run()
    first = id_in("out")
    run("--seed", 1)
    run("--seed", 2, "--overwrite")
    third = files_in("out")
    run("--seed", 2, "--overwrite")

    assert files_in("out") == third
    check_answers(folder_records("out"), prompts(5), job_seed=2)
    assert set_aside() == [first]
    assert len(list(Path("out").glob("**/jobs/*"))) == 2


def test_overwrite_keeps_a_job_that_cannot_be_compared_for_want_of_its_model():
    run()
    files = files_in("out")
    Path("down").touch()
    assert run("--device", "cpu", "--overwrite").returncode == 1
    Path("down").unlink()
    run("--device", "cpu", "--overwrite")
    assert files_in("out") == files


@pytest.mark.parametrize(
    ("first", "then"),
    [([], [[]]), (["--model", "missing"], [[]]), ([], [["--seed", 1], []])],
    ids=["the same job", "a job with no answers", "a job that is taken back"],
)
def test_a_result_file_that_the_user_has_edited_is_kept(first, then):
    run(*first)
    Path("out/output.jsonl").write_text("my own notes")
    for options in then:
        assert run(*options).returncode == 0
    check_answers(folder_records("out"), prompts(5))
    assert "my own notes" in [it.read_text() for it in Path("out").glob("previous/*/output.jsonl")]


@pytest.mark.parametrize("lost", [".batchmill", ".batchmill/jobs/*/job.json", "manifest.json"])
def test_answers_are_kept_when_what_describes_them_is_gone(lost):
    run()
    Path("out/output.jsonl").write_text("my own notes")
    (path,) = Path("out").glob(lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run("--seed", 1).returncode == 0
    assert "my own notes" in [it.read_text() for it in Path("out").glob("previous/*/output.jsonl")]


@pytest.mark.parametrize("damaged", ["output.jsonl", "manifest.json", "job.json", "*/*/shards/*"])
def test_a_run_ends_whole_whatever_was_damaged_in_its_folder(damaged):
    requests = prompts(5, special={2: "!fail engine_crashed"})  # so each run retries
    write_jsonl("input.jsonl", requests)
    run()
    (path,) = Path("out/.batchmill/jobs").glob(f"*/{damaged}")
    path.write_bytes(path.read_bytes()[:-40])
    for folder in Path("out").rglob("*/"):
        (folder / "Thumbs.db").touch()

    assert run().returncode == 3
    check_answers(folder_records("out"), requests)
    assert codes(folder_records("out")) == {2: "engine_crashed"}


def test_a_move_that_cannot_be_made_stops_the_run():
    run()
    files = files_in("out")
    Path("out/previous").write_text("in the way")
    done = run("--seed", 1)
    assert (done.returncode, files_in("out")) == (1, files)
    assert done.stderr.startswith("Cannot move the earlier answers in out: out/previous")


def test_flags_that_change_no_answer_resume_and_the_others_do_not():
    Path("model").mkdir()
    Path("model/weights").write_text("1")
    write_jsonl("input.jsonl", prompts(3, model="model"))
    run()
    first, records = id_in("out"), folder_records("out")

    Path("model/README").write_text("This file is no part of the model.")
    same = "--device cpu --backend cpu --dtype fp32 --model ./model/ --seed 0 --shard-size 2"
    assert run(*same.split(), "--expires-in", "1h", "--metadata", "a=b").returncode == 0
    assert (folder_records("out"), set_aside()) == (records, [])
    assert json.loads(Path("out/manifest.json").read_text())["metadata"] == {"a": "b"}

    for number, flags in enumerate(
        ["--dtype float16", "--backend reference", "--kv-dtype int8"], 1
    ):
        run(*flags.split())
        assert len(set_aside()) == number
    last = id_in("out")
    run("--kv-dtype", "int8", "--device", "cpu")
    assert id_in("out") == last
    run()
    assert id_in("out") == first


def test_new_weights_are_noticed_though_their_size_and_mtime_stay():
    Path("model").mkdir()
    write_jsonl("input.jsonl", prompts(1, model="model"))
    for revision in "12":
        Path("model/weights").write_text(revision)
        os.utime("model/weights", (1, 1))
        run()
        assert folder_records("out")[0]["response"]["body"]["choices"][0]["text"][0] == revision


def test_the_order_of_a_schema_s_properties_tells_jobs_apart():
    for names in ("ab", "ba"):
        schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
        assert run("--set", f"guided_json={json.dumps(schema)}").returncode == 0
    assert len(set_aside()) == 1


class Crash(BaseException):
    pass


def crash_at(step, patch):
    """From that change to the file system on, none happens, as if the process had been killed."""
    steps = count()

    def guarded(change):
        def call(*paths, **options):
            is_hidden = Path(paths[-1]).name.startswith(".")  # a draft, which nothing reads
            if not is_hidden and next(steps) >= step:
                raise Crash
            return change(*paths, **options)

        return call

    for name in ("rename", "replace", "link", "unlink", "rmdir"):
        patch.setattr(os, name, guarded(getattr(os, name)))


def test_a_crash_at_any_step_of_a_move_loses_nothing(monkeypatch):
    files = {}
    for seed in (0, 1):
        run("--seed", seed)
        files[seed] = files_in("out")
    shutil.move("out", "before")
    monkeypatch.setattr(launch, "LOCAL_RUNNER", ("true",))  # no line may have to run again
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def go_to(seed):
        command("run", "input.jsonl", "--out", "out", "--date", DATE, "--seed", seed)
        assert files_in("out") == files[seed]

    for step in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("before", "out")
        try:
            with monkeypatch.context() as patch:
                crash_at(step, patch)
                go_to(0)
            break
        except Crash:
            for seed in (step % 2, 1 - step % 2):
                go_to(seed)
    assert step > 20


def test_a_trial_of_a_suite_keeps_the_checkpoints_of_its_interrupted_run(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("BATCHMILL_CHECKPOINT_SECONDS", "0.1")
    unpack(RELEASES[0], ".")
    rows = Path("rows.jsonl").read_text()
    Path("rows.jsonl").write_text(rows + '{"text": "!gate never"}\n')
    with subprocess.Popen([*echo.COMMAND, "eval", "suite.toml"]) as first:
        checkpoint = eventually(lambda: next(tmp_path.glob("cache/**/records/0*"), None))
        first.send_signal(signal.SIGINT)
    Path("rows.jsonl").write_text(rows)
    assert cli("eval", "suite.toml").returncode == 0
    assert list(tmp_path.glob(f"cache/**/{checkpoint.name}"))


def test_a_report_that_only_the_folder_holds_is_not_overwritten(tmp_path):
    suite = write_suite(tmp_path)
    for store, name, wrong in [("gone", "a", ()), ("store", "b", (1,)), ("store", "c", (2,))]:
        evaluate(Client(store), suite, doubler(wrong), name)
        command("report", name, "--store", store, "--out", "out")

    assert set_aside() == ["a"]  # the store still has b
    for name in ("report.json", "report.html", "items/main/double.json"):
        kept = Path("out/previous/a", name).read_bytes()
        assert kept == Path("gone/evaluations/a", name).read_bytes()
