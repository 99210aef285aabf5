"""Damage to one job: to pieces that have no checksum, to its counts, and to much at once."""

import json
import random
from pathlib import Path

import pytest

from batchmill.jobs import BatchmillError, Client, JobOptions
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.state import catalog
from batchmill.jobs.submit import sharding
from batchmill.jobs.tick import Tick
from testkit.damaging import cut, harm, work
from testkit.evaluating import command
from testkit.fleet import DATE, check_answers, codes, folder_records, prompts
from testkit.handwork import answer, answer_all, claim
from testkit.releases import unpack
from testkit.serving import chat_lines, in_thread


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHMILL_STORE", "store")
    monkeypatch.setenv("ECHO_HUB", str(tmp_path))
    return Client()


@pytest.fixture
def old_requests(client, tmp_path):
    """Those of `half`, a job that the first release left with one checkpoint in each shard."""
    unpack("3dfef8b", tmp_path)
    (tmp_path / "end").touch()
    lines = Path("half.jsonl").read_text().splitlines()
    return [*map(json.loads, lines[:-1]), lines[-1]]


def first(pattern, job="*"):
    return min(Path("store/jobs").glob(f"{job}/{pattern}"))


def fetched(client, job):
    client.download(job, "out")
    return folder_records("out")


def drop_last_row(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def replace(old, new):
    def change(path):
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new, 1))

    return change


OLD_HARMS = {
    "cut": cut,
    "a row is gone": drop_last_row,
    "a row is doubled": lambda path: path.write_bytes(path.read_bytes() * 2),
    "no JSON": replace(b'"body":{', b'"body":['),
    "another number": replace(b'"line":', b'"line":7'),
}


@pytest.mark.parametrize("how", OLD_HARMS)
def test_a_checkpoint_without_a_checksum_is_checked_row_by_row(client, old_requests, how):
    leases = sorted(Path("store/jobs/half").glob("work/*/leases/*"))
    finished = next(it.name for it in leases if json.loads(it.read_bytes())["done"])
    OLD_HARMS[how](first(f"work/*/records/{finished}-*", "half"))
    work(client)
    check_answers(records := fetched(client, "half"), old_requests, job_seed=7)
    lost = {"a row is gone": 1, "a row is doubled": 0}.get(how, 10)
    assert list(codes(records).values()) == ["batch_aborted"] * lost + ["invalid_json"]

    retry = client.retry("half")
    work(client)
    check_answers(records := fetched(client, retry), old_requests, job_seed=7)
    assert codes(records) == {41: "invalid_json"}


@pytest.mark.parametrize("change", [cut, drop_last_row, replace(b"\t{", b"\t[")])
def test_a_damaged_shard_without_a_checksum_is_named_and_its_lines_counted(
    client, old_requests, change
):
    change(shard := first("work/*/shards/*", "untouched"))
    work(client)
    assert f"{shard} is damaged" in client.status("untouched").waiting_reason
    with pytest.raises(BatchmillError, match=f"{shard} is damaged"):
        command("tick")

    total = client.cancel("untouched").request_counts.total
    assert codes(fetched(client, "untouched")) == dict.fromkeys(range(1, total + 1), "input_lost")


def test_a_job_json_without_a_copy_is_shown_and_its_answers_can_be_had(client, old_requests):
    kept = list(client.results("half", partial=True))
    for job in ("half", "finished", "untouched"):
        cut(first("job.json", job))
    rows = {it["id"]: it["status"] for it in json.loads(command("list", "--json").stdout)}
    assert (rows["half"], rows["finished"]) == ("damaged", "completed")
    assert "half/job.json is damaged" in command("list").stdout
    assert len(Tick(client).run().troubles) == 2
    assert {it.name for it in find_damage(client.store)} == {"half", "untouched"}
    work(client)

    assert list(client.results("half", partial=True)) == kept
    assert client.cancel("half").status == client.status("half").status == "cancelled"
    check_answers(records := fetched(client, "half"), old_requests, job_seed=7)
    assert codes(records) == {9: "batch_cancelled", 40: "batch_cancelled", 41: "invalid_json"}
    with pytest.raises(BatchmillError, match="submit its input again"):
        client.retry("half")

    for job in ("finished", "untouched"):
        client.delete(job)
        assert not [it for it in client.store.entries("") if job in it.key]
    assert not Tick(client).run().troubles


def test_the_pieces_are_still_rows_that_the_first_release_reads(client):
    job = client.submit([*prompts(4), "{"])
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    (name,) = json.loads(first("work/*/leases/*").read_bytes())["checkpoints"]

    rows = first("work/*/shards/*").read_bytes().split(b"\n")
    assert rows.pop() == b""
    assert [len(json.loads(row.split(b"\t")[0])) for row in rows] == [4] * 4
    for piece, count in ((f"00000000-{name}", 4), ("intake-000000", 1)):
        rows = [
            row.split("\t") for row in first(f"work/*/records/{piece}").read_text().splitlines()
        ]
        assert [int(number) == json.loads(text)["line"] for number, _, text in rows] == [
            True
        ] * count
    stored = json.loads(first("job.json").read_bytes())
    assert (stored["format"], stored["sections"], stored["shards"]) == (1, [[1, 1]], [[0, 4]])


@pytest.mark.parametrize("name", ["job.json", "work/*/state.json", "work/*/leases/*"])
def test_a_newer_format_is_left_alone_and_is_no_trouble(client, name):
    job = client.submit(prompts(2))
    claim(client, job, seconds=0)
    path = first(name)
    path.write_text(newer := json.dumps({"format": 3, "whatever": []}))
    other = client.submit(prompts(2))
    work(client)

    assert client.status(other).status == "completed"
    assert not Tick(client).run().troubles
    assert [it.is_newer for it in find_damage(client.store)] == [True]
    assert json.loads(command("list", "--json").stdout)[1]["status"] == "newer_format"
    assert path.read_text() == newer


def test_a_living_holder_mends_its_own_lease(client):
    job = client.submit(prompts(4))
    lease = claim(client, job)
    lines = lease.unrecorded_lines()
    answer(lease, lines[:2])
    cut(first("work/*/leases/*"))
    answer(lease, lines[2:])
    Tick(client).run()
    assert client.status(job).request_counts.completed == 4


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_lease_that_miscounts_its_records_costs_none(client, count):
    job = client.submit(prompts(4), options=JobOptions(date=DATE))
    lease = claim(client, job, seconds=0)
    answer(lease, lease.unrecorded_lines()[:2])
    replace(b'"completed":2', b'"completed":%d' % count)(first("work/*/leases/*"))
    work(client)
    check_answers(records := fetched(client, job), prompts(4))
    assert not codes(records)


def test_a_worker_runs_a_shard_again_that_it_has_seen_finished(client, monkeypatch):
    """Else it would wait for an end that no tick can see."""
    monkeypatch.setenv("BATCHMILL_LEASE_SECONDS", "1")
    job = client.submit(prompts(4), options=JobOptions(date=DATE))

    with pytest.MonkeyPatch.context() as patch:

        def lose_the_lease(*_, **__):
            patch.undo()
            first("work/*/leases/*").unlink()

        patch.setattr("batchmill.worker.entrypoints.fleet.end_job", lose_the_lease)
        work(Client())
    check_answers(fetched(client, job), prompts(4))


def test_a_rebuilt_state_keeps_the_pinned_revision(client):
    job = client.submit(prompts(4), options=JobOptions(shard_size=2))
    lease = claim(client, job)
    answer(lease, lease.unrecorded_lines())
    cut(first("work/*/state.json"))
    Path("revision").write_text("second")
    work(client)
    manifest = client.status(job)
    assert {it.revision for it in manifest.provenance} == {"first"}
    assert "state.json was damaged" in manifest.warnings[0]


def test_a_rebuilt_state_does_not_free_a_model_that_the_server_forbade(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("BATCHMILL_MODELS", "echo")
        with in_thread("store") as caller:
            forbidden = chat_lines(2, "private/model").splitlines(keepends=True)[1]
            job = caller.create(chat_lines(1) + forbidden).id
    cut(first("work/*/state.json"))
    work(client)
    assert codes(fetched(client, job)) == {2: "model_not_found"}


def test_a_deleted_job_json_or_index_entry_comes_back(client):
    jobs = [client.submit(prompts(2), id=name) for name in "abc"]
    first("job.json", "a").unlink()
    for name in "bc":
        next(Path("store/index/active").glob(f"*/*-{name}")).unlink()
    client.submit(prompts(2), id="b")
    assert [it.id for it, _ in catalog.active(client.store)] == ["a", "b"]
    Tick(client).run()
    assert not list(find_damage(client.store, thorough=True))
    work(client)
    assert {client.status(job).status for job in jobs} == {"completed"}


def test_cancelling_a_job_whose_manifest_is_deleted_keeps_its_results(client):
    job = answer_all(client, client.submit(prompts(3)))
    before = fetched(client, job)
    first("manifest.json").unlink()
    path = first("work/*/state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"assembler_until": 0}))
    assert client.cancel(job).status == "completed"
    assert fetched(client, job) == before


def test_a_finished_job_with_everything_damaged_gives_what_is_left(client):
    job = answer_all(client, client.submit(prompts(3)))
    for name in ("job.json", "work/*/job.json", "work/*/state.json", "manifest.json"):
        cut(first(name))
    cut(first("output.jsonl"))
    manifest = client.download(job, "out", partial=True)
    assert (manifest.request_counts.completed, "is damaged" in manifest.warnings[0]) == (2, True)
    client.cancel(job)
    client.delete(job)
    assert [it.key for it in client.store.entries("")] == ["store.json"]


def test_lost_lines_keep_their_numbers_and_ids_across_blank_lines(client, monkeypatch):
    monkeypatch.setattr(sharding, "SECTION_LINES", 8)
    requests = [it for request in prompts(20) for it in (request, "")]
    job = client.submit(requests, options=JobOptions(shard_size=3))
    for shard in Path("store").glob("jobs/*/work/*/shards/*[25]"):
        shard.unlink()
    client.cancel(job)
    records = fetched(client, answer_all(client, client.retry(job)))
    assert [(it["line"], it["custom_id"]) for it in records] == [
        (2 * n - 1, f"r{n}") for n in range(1, 21)
    ]
    assert list(codes(records).values()) == ["input_lost"] * 4


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 200))]
)
def test_a_job_with_much_damage_can_be_cancelled_with_no_wrong_answer(client, monkeypatch, seed):
    monkeypatch.setattr(sharding, "SECTION_LINES", 8)
    dice, requests = random.Random(seed), [*prompts(9), "{", *prompts(20)[9:]]
    job = client.submit(requests, options=JobOptions(shard_size=3))
    for shard in dice.sample(range(8), 6):
        lease = claim(client, job, shard, seconds=0)
        for line in lease.unrecorded_lines()[: dice.randint(1, 3)]:
            answer(lease, [line], line.custom_id)
    objects = sorted(it for it in Path("store/jobs").rglob("*") if it.is_file())
    objects.remove(first("work/*/job.json"))
    for path in dice.sample(objects, len(objects) // 3):
        harm(path, dice.choice(["cut", "emptied", "garbage", "zeroed"]), dice)

    so_far = [it for it in client.results(job, partial=True) if not it["error"]]
    assert client.cancel(job).status == "cancelled"
    records = fetched(client, job)
    assert [it["line"] for it in records] == list(range(1, 22))
    assert [it for it in records if not it["error"]] == so_far
    assert all(it["response"]["body"]["choices"][0]["text"] == it["custom_id"] for it in so_far)


def test_a_count_of_records_is_not_misled_by_their_text(client):
    text = '"finish_reason":"length","usage":{"prompt_tokens":9},"response":{"model":"x"}\\'
    requests = [{"custom_id": f"{text}{n}", "model": "echo", "prompt": "x"} for n in range(3)]
    job = answer_all(client, client.submit(requests), text)
    before = client.status(job)
    cut(first("work/*/state.json"))
    cut(first("manifest.json"))
    facts = {"request_counts", "finish_reasons", "usage", "provenance", "files", "status"}
    assert client.status(job).model_dump(include=facts) == before.model_dump(include=facts)
