"""Whatever state the earlier job is in, and by whichever way the new one comes."""

import json
import shutil
from pathlib import Path

import openai
import pytest

from batchmill.jobs import Client, InputRefused, JobOptions, inbox
from batchmill.jobs.reuse import matching
from batchmill.jobs.schedules import editing, firing
from batchmill.jobs.state import catalog
from batchmill.jobs.submit import sharding
from testkit.counting import CountingServer, greedy, records_of, runner_for, submit, work
from testkit.fleet import (
    DATE,
    check_answers,
    cli,
    codes,
    essence,
    folder_records,
    prompts,
    write_jsonl,
)
from testkit.releases import RELEASES, unpack
from testkit.serving import CHAT, in_thread


def stop_after(client, prompt):
    """Work until the server has been given this prompt, which it never answers."""
    server = CountingServer()
    runner, context = runner_for(client, server)
    poll = server.poll

    def poll_and_stop(timeout):
        answers = poll(0)
        if prompt in server.computed:
            context.stop()
        return answers

    server.poll = poll_and_stop
    runner.drain()


def test_a_reused_record_is_the_new_job_s_and_can_be_reused_in_turn(client, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 3)
    texts = ["a", 'b \u2028 ,"response": "body":{"id":"', "!long", "d", "e"]
    as_json = {"response_format": {"type": "json_object"}}
    first = submit(client, greedy(*texts, **as_json), "first")
    work(client)
    originals = records_of(client, first)
    Path("in").mkdir()
    for name, part in (("1.jsonl", ["new", *texts[:1:-1]]), ("2.jsonl", texts[1::-1])):
        write_jsonl(f"in/{name}", greedy(*part, **as_json))
    second = submit(client, "in", "second", reuse="first", shard_size=2)
    client.delete(first)
    assert work(client) == ["new"]

    records = records_of(client, second)
    assert [it["custom_id"] for it in records] == [f"line-{n}" for n in range(1, 7)]
    assert records[5]["source"] == {"file": "2.jsonl", "row": 2}
    for copy, original in zip(records[:0:-1], originals, strict=True):
        body, name = copy["response"]["body"], copy["response"]["request_id"]
        assert name.startswith(f"req_{catalog.load(client.store, second).token}")
        assert (copy["id"], body["id"]) == (f"batch_{name}", name.replace("req_", "cmpl-"))
        assert body | {"id": ""} == original["response"]["body"] | {"id": ""}
    manifest = client.status(second)
    assert (manifest.reused, manifest.truncated_json) == (5, 1)
    assert manifest.origin == {"reused_from": "first"}
    assert (manifest.usage.completion_tokens, manifest.usage.copied_completion_tokens) == (12, 10)
    client.store.put("jobs/second/manifest.json", b"damaged")
    assert client.status(second).reused == 5

    assert submit(client, "in", "second", reuse="first", shard_size=2) == "second"
    submit(client, greedy("new", *texts, **as_json), reuse="second")
    assert work(client) == []


def test_failures_are_never_reused(client):
    lines = [*greedy("!fail context_length_exceeded", "a", "!fail engine_crashed"), {"prompt": 5}]
    first = submit(client, lines)
    work(client)
    job = submit(client, lines, reuse=first)
    assert work(client) == ["!fail context_length_exceeded", "!fail engine_crashed"]
    assert codes(records_of(client, job)) == codes(records_of(client, first))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_job_that_did_not_finish_gives_what_it_has(client, is_cancelled):
    lines = greedy("a", "b", "!gate open")
    first = submit(client, lines)
    stop_after(client, "!gate open")
    if is_cancelled:
        client.cancel(first)
    job = submit(client, lines, reuse=first)
    client.delete(first)
    Path("open").touch()
    assert (work(client), client.status(job).reused) == (["!gate open"], 2)


def test_a_retry_reuses_what_its_job_would_have_and_gives_the_answers_that_it_kept(client):
    first = submit(client, greedy("a", "b"))
    work(client)
    second = submit(client, [*greedy("a", "b", "c")], reuse=first)
    client.cancel(second)
    client.retry(second)
    assert work(client) == ["c"]

    lines = [{"prompt": "drawn"}, *greedy("d", "!fail engine_crashed")]
    job = submit(client, lines)
    for _ in range(2):
        work(client)
        old, job = job, client.retry(job)
        client.delete(old)
    work(client)
    submit(client, lines, reuse=job)
    assert work(client) == ["!fail engine_crashed"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("first/output.jsonl", "abcd"),
        ("first/work/*/shards/00000000", "ab"),
        ("second/work/*/records/candidates-00000001", "cd"),
    ],
)
@pytest.mark.parametrize("harm", ["altered", "deleted"])
def test_damage_costs_only_computation(client, pattern, expected, harm):
    def do_harm():
        (path,) = Path("store/jobs").glob(pattern)
        data = path.read_bytes().replace(b'"first ', b'"wrong ').replace(b'"a"', b'"c"')
        path.write_bytes(data) if harm == "altered" else path.unlink()

    submit(client, greedy(*"abcd"), "first", shard_size=2)
    work(client)
    if pattern.startswith("first"):
        do_harm()
    submit(client, greedy(*"abcd"), "second", shard_size=2, reuse="first")
    if pattern.startswith("second"):
        do_harm()
    assert work(client) == list(expected)
    bodies = [it["response"]["body"] for it in records_of(client, "second")]
    assert len({it["choices"][0]["text"] for it in bodies}) == 4 and "wrong" not in str(bodies)


@pytest.mark.parametrize("change", ["delete", "finish"])
def test_the_earlier_job_may_go_or_end_while_it_is_read(client, monkeypatch, change):
    lines = greedy("a", "!gate open")
    first = submit(client, lines)
    stop_after(client, "!gate open")
    Path("open").touch()
    read = matching.results_so_far

    def read_and_change(*arguments):
        found = read(*arguments)
        client.delete(first) if change == "delete" else work(client)
        return found

    monkeypatch.setattr(matching, "results_so_far", read_and_change)
    job = submit(client, lines, reuse=first)
    assert work(client) == (["!gate open", "a"] if change == "delete" else [])
    assert not codes(records_of(client, job))


def test_another_job_that_takes_the_earlier_one_s_id_lends_it_no_answer(client, monkeypatch):
    submit(client, greedy("a"), "first")
    work(client)
    read = matching.final_manifest

    def replace_and_read(*arguments):
        client.delete("first")
        submit(client, greedy("b"), "first")
        work(client)
        return read(*arguments)

    monkeypatch.setattr(matching, "final_manifest", replace_and_read)
    submit(client, greedy("a"), reuse="first")
    assert work(client) == ["a"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("typo", "no such job"), ("previous", "for schedules"), (".", "not the --out of a `run`")],
)
def test_a_wrong_name_is_refused_and_leaves_nothing(client, name, cause):
    with pytest.raises(InputRefused, match=cause):
        submit(client, greedy("a"), reuse=name)
    assert [entry.key for entry in client.store.entries("jobs/")] == []


def test_a_job_of_the_first_release_is_reused_and_its_workers_decline_the_new_one():
    unpack(RELEASES[0], ".")
    client = Client("new")
    kept = list(
        Client("out/.batchmill").results(next(Client("out/.batchmill").jobs()).id, partial=True)
    )
    job = submit(client, "half.jsonl", reuse=Path("out"), model=None)
    assert catalog.load(client.store, job).format == 2
    Path("end").touch()
    work(client)
    answers = essence([it for it in kept if not it["error"]])
    assert client.status(job).reused == len(answers) > 0
    assert all(it in essence(records_of(client, job)) for it in answers)


def test_a_schedule_pays_only_for_new_rows_whatever_became_of_its_last_run(client):
    def day(number, *rows):
        write_jsonl("rows.jsonl", greedy(*rows))
        draft = editing.draft("daily", "0 0 * * *", "UTC", "rows.jsonl", False)
        options = JobOptions(model="echo", reuse="previous", date=f"2025-01-0{number}")
        editing.add(client.store, draft, options, replace=True)
        return firing.run_now(client, "daily")

    first = day(1, "a", "b")
    assert work(client) == ["a", "b"]
    second = day(2, "c", "b", "a")
    assert work(client) == ["c"]
    client.delete(first)
    client.cancel(cancelled := day(3, "c", "b", "a"))
    client.delete(day(4, "c"))
    fifth = day(5, "d", "a", "b", "c")
    assert work(client) == ["d"]
    assert client.status(fifth).origin["reused_from"] == f"{cancelled},{second}"
    assert client.status(day(6, "a")).origin["reused_from"] == fifth


def test_services_take_an_id_and_never_a_folder(tmp_path):
    Path("folder/.batchmill").mkdir(parents=True)
    lines = [{"model": "a/b", "messages": [{"role": "user", "content": "a"}]}]
    with in_thread(tmp_path / "store") as server:
        client, batch = server.client, server.create(json.dumps(lines[0]).encode())
        assert work(client) == ["a"]

        def create(reuse):
            order = {"endpoint": CHAT, "completion_window": "24h", "extra_body": {"reuse": reuse}}
            return server.api.batches.create(input_file_id=batch.input_file_id, **order).id

        jobs = [
            create(batch.id),
            inbox._submit(client, {"requests": lines, "reuse": batch.id}, "m"),
        ]
        assert (work(client), [client.status(job).reused for job in jobs]) == ([], [1, 1])
        for folder in ("folder", str(tmp_path / "folder")):
            with pytest.raises(openai.BadRequestError):
                create(folder)
            with pytest.raises(InputRefused, match="no such job"):
                inbox._submit(client, {"requests": lines, "reuse": folder}, "n")
            with pytest.raises(InputRefused, match="no such job"):
                draft = editing.draft("daily", "0 0 * * *", "UTC", "rows.jsonl", False)
                editing.add(client.store, draft, JobOptions(reuse=folder))


def test_run_reuses_its_folder_s_job_only_with_the_same_fingerprint_unless_it_is_asked_to():
    def run(count, *options, out="out"):
        write_jsonl("input.jsonl", prompts(count))
        done = cli("run", "input.jsonl", "--out", out, "--date", DATE, *options)
        assert done.returncode == 0, done.stderr
        check_answers(folder_records(out), prompts(count))
        reused = json.loads(Path(out, "manifest.json").read_text())["reused"]
        assert not reused or f"{reused} answers were reused" in done.stderr
        return reused

    assert run(2) == 0
    assert run(3) == 2
    assert cli("run", "input.jsonl", "--out", "out", "--limit", 1).returncode == 0
    assert run(4) == 3
    assert run(5, "--backend", "reference") == 0
    assert run(6, "--backend", "reference", "--overwrite") == 0
    assert run(7, "--reuse", "out", out="other") == 6
    shutil.rmtree("out")
    assert run(7, "--reuse", "out", out="other") == 6
