import io
import json
import random
from itertools import islice

import pytest

from batchmill.jobs import (
    BatchmillError,
    Client,
    InputRefused,
    JobConflict,
    JobNotFound,
    JobOptions,
    JobUnfinished,
    ModelChoice,
    tick,
)
from batchmill.jobs.records import Line
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog
from batchmill.jobs.state.shard_files import read_shard
from batchmill.jobs.submit import sharding
from batchmill.jobs.submit.intake import SeenIds
from batchmill.jobs.tick import Tick
from testkit.fleet import codes, folder_records, prompts, write_jsonl
from testkit.handwork import answer, answer_all, claim


def keys(client):
    return [entry.key for entry in client.store.entries("") if entry.key != "store.json"]


def test_the_same_id_and_input_make_no_second_job(client, tmp_path):
    source = write_jsonl(tmp_path / "input.jsonl", prompts(3))
    client.submit(source, id="nightly")
    before = keys(client)
    assert client.submit(io.BytesIO(source.read_bytes()), id="nightly") == "nightly"
    with pytest.raises(JobConflict):
        client.submit(prompts(4), id="nightly")
    with pytest.raises(JobConflict):
        client.submit(source, id="nightly", options=JobOptions(seed=1))
    assert keys(client) == before


@pytest.mark.parametrize("id", ["../up", "a/b", "..", ".hidden", "", "a\n", "é", "x" * 129])
def test_an_id_cannot_leave_its_prefix(client, id):
    with pytest.raises(BatchmillError, match="not a valid job id"):
        client.submit(prompts(1), id=id)
    for call in (client.status, client.cancel, client.delete, client.retry, client.results):
        with pytest.raises(JobNotFound):
            call(id)
    assert keys(client) == []


def test_an_empty_or_missing_input_is_refused(client, tmp_path):
    with pytest.raises(InputRefused, match="empty"):
        client.submit(io.BytesIO(b"\n\n"))
    with pytest.raises(InputRefused, match="does not exist"):
        client.submit(tmp_path / "absent.jsonl")
    assert keys(client) == []


def test_an_interrupted_submit_leaves_no_half_job(client, monkeypatch):
    def breaks_off():
        yield from prompts(30_000)
        assert keys(client)
        assert list(client.jobs()) == []
        raise KeyboardInterrupt

    monkeypatch.setattr(sharding, "SECTION_LINES", 1000)
    with pytest.raises(KeyboardInterrupt):
        client.submit(breaks_off(), id="big")
    assert keys(client) == []


def test_what_a_killed_submit_leaves_is_invisible_and_swept_later(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client.store, "create", lambda key, _: "job.json" in key and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            client.submit(prompts(5), id="big")
    strays = set(keys(client))
    assert list(client.jobs()) == []

    answer_all(client, client.submit(prompts(5), id="big"))
    assert strays < set(keys(client))
    monkeypatch.setattr(tick, "ABANDONED_SECONDS", -1)
    Tick(client).run()
    assert strays.isdisjoint(keys(client))
    assert [job.request_counts.completed for job in client.jobs()] == [5]


def test_shards_hold_one_model_and_neighbouring_prefixes(client):
    requests = [
        {"model": "ab"[n % 2], "prompt": f"topic {n % 7} " * 50 + str(n)} for n in range(140)
    ]
    job = catalog.load(client.store, client.submit(requests, options=JobOptions(shard_size=10)))
    for shard in range(14):
        held = [requests[line.number - 1] for line in read_shard(client.store, job, shard)]
        assert len({(it["model"], it["prompt"].split()[1]) for it in held}) == 1


def test_records_return_to_input_order_across_sections(client, monkeypatch, tmp_path):
    monkeypatch.setattr(sharding, "SECTION_LINES", 50)
    monkeypatch.setattr("batchmill.jobs.results.merge._MEMORY_BYTES", 1000)
    requests = prompts(220)
    requests[60], requests[99], requests[170] = "{", "", requests[3]
    job = answer_all(client, client.submit(requests, options=JobOptions(shard_size=7)))
    client.download(job, tmp_path / "out")

    records = folder_records(tmp_path / "out")
    assert [record["line"] for record in records] == [n for n in range(1, 221) if n != 100]
    assert codes(records) == {61: "invalid_json", 171: "duplicate_custom_id"}
    assert "Line 4" in records[169]["error"]["message"]
    assert all(it["custom_id"] == f"r{it['line']}" for it in records if not it["error"])
    assert list(client.results(job)) == records


def test_a_job_of_nothing_but_bad_lines_ends_without_a_worker(client):
    status = client.status(client.submit(['{"prompt": "no model"}', "{"]))
    assert (status.status, status.request_counts.failed) == ("completed", 2)


def test_cancel_and_retry_across_sections(client, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 20)
    job = client.submit([*prompts(70), "{"], options=JobOptions(shard_size=8))
    lease = claim(client, job, shard=4)
    answer(lease, lease.unrecorded_lines()[:5], "kept")
    with pytest.raises(JobUnfinished):
        client.retry(job)
    assert len(list(client.results(job, partial=True))) == 6

    assert client.cancel(job).status == "cancelling"
    lease.release(None, 0)
    lease.write()
    Tick(client).run()
    assert client.status(job).error_counts == {"batch_cancelled": 65, "invalid_json": 1}

    again = answer_all(client, client.retry(job), "new")
    client.delete(job)
    records = list(client.results(again))
    texts = [it["response"]["body"]["choices"][0]["text"] for it in records[:70]]
    assert (texts.count("kept"), texts.count("new"), codes(records)) == (
        5,
        65,
        {71: "invalid_json"},
    )
    assert client.status(again).usage.prompt_tokens == 210


def test_tick_expires_a_job_that_no_worker_took(client):
    job = client.submit(prompts(3), options=JobOptions(expires_in=1e-6))
    Tick(client).run()
    assert client.status(job).status == "expired"
    assert set(codes(client.results(job)).values()) == {"batch_expired"}


def test_a_deletion_cut_short_is_finished_by_tick(client, monkeypatch):
    job, delete = answer_all(client, client.submit(prompts(3))), client.store.delete
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(client.store, "delete", lambda key: 1 / 0 if "errors" in key else delete(key))
        client.delete(job)
    Tick(client).run()
    assert keys(client) == []


def test_a_stray_file_of_a_deleted_namesake_is_not_published(client):
    job = client.submit(prompts(2))
    client.store.put(f"jobs/{job}/output.jsonl", b"stale\n")
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    Tick(client).run()
    Tick(client).run()
    assert [record["line"] for record in client.results(job)] == [1, 2]


def test_any_text_stays_on_one_line_for_any_reader(client):
    text = "a\u2028b\u2029c\x85d\re\x0bf\x1c\U0001f600"
    job = answer_all(
        client, client.submit([{"custom_id": text, "model": "m", "prompt": "x"}]), text
    )
    (line,) = client.open(job, "output.jsonl").read().decode().splitlines()
    assert json.loads(line)["custom_id"] == text


def test_aliases_are_resolved_line_by_line(client):
    aliases = {"mini": ModelChoice(model="org/small", revision="abc", quantize="int4")}
    requests = [{"model": name, "prompt": "x"} for name in ("mini", "org/large", "mini")]
    job = client.submit(requests, options=JobOptions(aliases=aliases, quantize="int8"))
    models = catalog.load(client.store, job).models
    assert [(it.name, it.revision, it.quantize) for it in models] == [
        ("org/small", "abc", "int4"),
        ("org/large", None, "int8"),
    ]


def test_an_s3_prefix_is_read_in_key_order(s3, s3_store):
    for name, ids in {"b.jsonl": "cd", "a.jsonl": "ab", "_SUCCESS": "x"}.items():
        lines = "".join(f'{{"custom_id": "{it}", "model": "m", "prompt": "x"}}\n' for it in ids)
        s3.put(f"{s3_store}-inputs/{name}", lines.encode())
    client = Client()
    records = list(client.results(answer_all(client, client.submit(f"{s3_store}-inputs"))))
    assert [(it["line"], it["custom_id"]) for it in records] == list(enumerate("abcd", 1))
    assert records[2]["source"] == {"file": "b.jsonl", "row": 1}
    with pytest.raises(InputRefused, match="does not exist"):
        client.submit(f"{s3_store}-inputs/a")


def test_jobs_page_newest_first(client):
    ids = [client.submit(prompts(1)) for _ in range(12)][::-1]
    assert [job.id for job in client.jobs()] == ids
    assert [job.id for job in client.jobs(after=ids[4])] == ids[5:]


def test_tick_status_and_list_make_no_more_calls_as_finished_jobs_pile_up(fleet, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", fleet.proxy.url)
    watched, job = Client(), fleet.submit(prompts(3))

    def calls_after_finishing(count):
        for _ in range(count):
            fleet.submit(["{"])
        Tick(fleet.client).run()
        fleet.proxy.calls.clear()
        Tick(watched).run(), watched.status(job), list(islice(watched.jobs(), 5))
        return len(fleet.proxy.calls)

    assert calls_after_finishing(8) == calls_after_finishing(16)


def test_status_reads_no_lease_that_tick_has_summed_up(client, monkeypatch):
    job = client.submit(prompts(50), options=JobOptions(shard_size=1))
    for shard in set(range(50)) - {7, 30}:
        lease = claim(client, job, shard)
        answer(lease, lease.unrecorded_lines())
    Tick(client).run()

    read, get = [], client.store.get
    monkeypatch.setattr(client.store, "get", lambda key: read.append(key) or get(key))
    assert client.status(job).request_counts.completed == 48
    assert not [key for key in read if "leases" in key]


def test_wait_gives_up_when_told_to(client):
    with pytest.raises(TimeoutError):
        client.wait(client.submit(prompts(1)), timeout=0)


def test_seen_ids_agree_with_a_dictionary():
    dice, seen, expected = random.Random(3), SeenIds(), {}
    for line in range(1, 150_000):
        name = str(dice.randrange(200_000))
        assert seen.first_line(name, line) == expected.setdefault(name, line)


def test_a_line_s_seed_is_fixed_for_ever():
    # printf '0:a' | sha256sum: the first 63 bits
    assert Line(1, "a", None).seed(0) == Line(9, "a", None).seed(0) == 0x9DF3C5FAB8EF8FE7 >> 1
    assert len({Line(1, name, None).seed(seed) for name in "ab" for seed in (0, 1)}) == 4


@pytest.mark.parametrize(
    ("name", "is_allowed"),
    [
        ("org/model", True),
        ("org/model@v2", True),
        ("/models/a", True),
        ("org/model2", False),
        ("/models/../etc", False),
        ("/exact@elsewhere", False),
        ("org/model@/../../etc", False),
    ],
)
def test_the_model_patterns(name, is_allowed):
    assert Settings(models="org/model, /models/*,/exact").allows_model(name) == is_allowed
