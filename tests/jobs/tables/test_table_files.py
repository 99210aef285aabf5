"""Where tables are written, and what becomes of earlier ones."""

import io
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from batchmill.jobs import Client
from batchmill.jobs.errors import JobConflict, StoreUnavailable, UsageError
from batchmill.jobs.local.run import check_apart
from batchmill.jobs.store import open_store
from batchmill.jobs.store.s3 import _Download
from batchmill.jobs.tables.table import ResultTable
from testkit.fleet import FILES, cli
from testkit.parquet import parquet_bytes
from testkit.serving import CHAT, in_thread
from testkit.tables import finish, results, submit

TABLES = {"results.parquet", "results.csv"}


def done(client, id, text="a"):
    return finish(client, submit(client, io.BytesIO(parquet_bytes({"text": [text]})), id))


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_a_table_stays_only_beside_its_own_files(client):
    first, second = done(client, "first"), done(client, "second")
    for flags in (["--format", "csv"], ["--format", "parquet"], []):
        results(client, first, *flags)
    assert names_in("out") == {*FILES, *TABLES}
    results(client, second)
    assert names_in("out") == set(FILES)

    third = submit(client, io.BytesIO(b"text\na\nb\n"), "third", shard_size=1)
    results(client, finish(client, third, shards=[0]), "--partial", "--format", "parquet")
    assert len(pd.read_parquet("out/results.parquet")) == 1
    results(client, finish(client, third, shards=[1]), "--partial")
    assert names_in("out") == set(FILES)


def test_the_same_file_in_another_partition_is_another_input(client):
    def partition(year):
        Path(f"{year}/year={year}").mkdir(parents=True)
        Path(f"{year}/year={year}/part.parquet").write_bytes(parquet_bytes({"text": ["a"]}))
        return str(year)

    submit(client, partition(2024), template="{{ year }}")
    with pytest.raises(JobConflict):
        submit(client, partition(2025), template="{{ year }}")


def test_a_users_own_file_of_that_name_is_left_alone(client):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine\n")
    Path("out/results.parquet").write_bytes(parquet_bytes({"mine": [1]}))
    results(client, done(client, "job"))
    assert names_in("out") == {*FILES, *TABLES}
    check_apart("out/results.csv", Path("out"), "parquet")
    with pytest.raises(UsageError, match="would replace"):
        check_apart("out/results.csv", Path("out"), "csv")


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_table_is_written_whole_or_not_at_all(client, monkeypatch, format):
    job, batches = done(client, "job"), ResultTable.batches

    def cut_short(table):
        yield from batches(table)
        raise StoreUnavailable("The store is down.")

    monkeypatch.setattr(ResultTable, "batches", cut_short)
    with pytest.raises(StoreUnavailable):
        results(client, job, "--format", format)
    assert names_in("out") == set(FILES)


def test_from_s3_to_s3(s3, s3_store):
    client, inputs, out = Client(), open_store(s3.new_store()), open_store(s3.new_store())
    inputs.put("day=2024-01-02/part-0.snappy.parquet", parquet_bytes({"text": ["a"]}))
    results(client, done(client, "earlier"), "--format", "csv", out=out.address)
    job = finish(client, submit(client, inputs.address))
    for _ in range(2):
        results(client, job, "--format", "parquet", out=out.address)
    assert {entry.key for entry in out.entries("")} == {*FILES, "results.parquet"}
    assert json.loads(out.get("manifest.json").data)["id"] == job
    frame = pd.read_parquet(io.BytesIO(out.get("results.parquet").data))
    assert list(map(str, frame.iloc[0, :3])) == ["a", "2024-01-02", "A"]


def test_a_limit_reads_little_of_a_parquet_file_in_s3(s3, s3_store, monkeypatch):
    sizes, read = [], _Download.readinto
    monkeypatch.setattr(
        _Download, "readinto", lambda it, buffer: sizes.append(read(it, buffer)) or sizes[-1]
    )
    texts = [random.Random(row).randbytes(1000).hex() for row in range(4000)]
    client, inputs = Client(), open_store(s3.new_store())
    inputs.put("in.parquet", data := parquet_bytes({"text": texts}, row_group_size=100))
    job = submit(client, f"{inputs.address}/in.parquet", limit=3)
    assert sum(sizes) < len(data) / 4
    assert client.table(finish(client, job))["text"].to_pylist() == texts[:3]


def test_an_upload_may_be_parquet_and_the_dashboard_gives_its_table(client):
    body = {"model": "owner/model", "messages": [{"role": "user", "content": "a"}]}
    data = parquet_bytes({"custom_id": ["x"], "body": [body], "team": [7]})
    with in_thread(client.store.address) as caller:
        upload = caller.api.files.create(file=("in.parquet", data), purpose="batch")
        order = {"input_file_id": upload.id, "endpoint": CHAT, "completion_window": "24h"}
        batch = caller.api.batches.create(**order)
        download = caller.http.get(f"/jobs/{finish(client, batch.id)}/files/results.csv")
    results(client, batch.id, "--format", "csv")
    assert download.content == Path("out/results.csv").read_bytes()
    (row,) = client.table(batch.id).to_pylist()
    assert (row["custom_id"], row["team"], row["answer"]) == ("x", 7, "A")


def test_run_writes_its_table_and_moves_it_with_its_job():
    def run(template, *flags):
        start = ["run", "in.parquet", "--out", "out", "--model", "echo"]
        return cli(*start, "--template", template, *flags)

    given = {"text": ["a", "!fail out_of_memory"], "n": [1, 2]}
    Path("in.parquet").write_bytes(parquet_bytes(given))
    assert run("{{ text }}", "--format", "csv").returncode == 3
    assert run("{{ text }}", "--format", "parquet").returncode == 3  # a retry of the failure
    assert "results.csv" not in names_in("out")
    frame = pd.read_parquet("out/results.parquet")
    assert frame[["text", "n"]].to_dict("list") == given
    assert frame["error_code"][1] == "out_of_memory"
    with pytest.raises(UsageError, match="would replace"):
        check_apart("out/results.parquet", Path("out"))

    assert run("{{ n }}").returncode == 0
    assert "results.parquet" not in names_in("out")
    (moved,) = Path("out").glob("previous/*/results.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(moved), frame)
