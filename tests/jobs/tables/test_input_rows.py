"""The input's own columns in the results, as pandas and DuckDB read them."""

import io
import json
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchmill.jobs import Client, InputRefused, JobOptions
from batchmill.jobs.doctor.damage import find_damage
from batchmill.jobs.errors import Damaged
from batchmill.jobs.submit import rows
from testkit.fleet import FILES
from testkit.parquet import TYPES, every_type, parquet_bytes
from testkit.releases import RELEASES, unpack
from testkit.tables import chat, csv_rows, finish, results, submit

NEW = ["answer", "error_code", "error"]
TABLE = "out/results.parquet"


def table_of(client, data, **options):
    input = io.BytesIO(data.encode() if isinstance(data, str) else data)
    return client.table(finish(client, submit(client, input, **options)))


def folder_table(client, *tables):
    Path("in").mkdir()
    for number, table in enumerate(tables):
        Path(f"in/part-{number}.parquet").write_bytes(parquet_bytes(table))
    return client.table(finish(client, submit(client, "in")))


def test_every_type_passes_through_after_the_input_is_gone(client, monkeypatch):
    monkeypatch.setattr(rows, "PART_BYTES", 1)
    pq.write_table(every_type(), "in.parquet", row_group_size=2)
    given = pq.read_table("in.parquet")
    described = duckdb.sql("describe from 'in.parquet'").fetchall()
    job = submit(client, "in.parquet", id_column="small")
    Path("in.parquet").rename("moved.parquet")
    results(client, finish(client, job), "--format", "parquet")

    written = pq.read_table(TABLE)
    assert written.column_names == [*given.column_names, *NEW]
    assert written.select(given.column_names).schema == given.schema
    assert written.select(given.column_names).to_pylist() == given.to_pylist()
    assert written["error_code"].to_pylist() == [None, "invalid_request", "duplicate_custom_id"]
    assert client.table(job).schema == written.schema
    assert duckdb.sql(f"describe from '{TABLE}'").fetchall()[:-3] == described
    differing = f"select * exclude ({','.join(NEW)}) from '{TABLE}' except all from 'moved.parquet'"
    assert duckdb.sql(f"select count(*) from ({differing})").fetchall() == [(0,)]

    results(client, job, "--format", "csv")
    first = csv_rows()[0]
    assert {name: first[name].removeprefix("'") for name in TYPES} == {
        name: text for name, (*_, text) in TYPES.items()
    }


def test_pandas_gets_its_own_frame_back(client):
    frame = pd.DataFrame(
        {
            "text": ["a", "b"],
            "count": pd.array([None, 2**62 + 1], "Int64"),
            "size": pd.Categorical(["s", "l"], ["s", "m", "l"], ordered=True),
            "ratio": [float("nan"), -0.0],
        },
        pd.Index([7, 3], name="key"),
    )
    frame.to_parquet("in.parquet")
    results(client, finish(client, submit(client, "in.parquet")), "--format", "parquet")
    written = pd.read_parquet(TABLE)
    pd.testing.assert_frame_equal(written[frame.columns], frame)
    assert written["answer"].to_dict() == {7: "A", 3: "B"}


@pytest.mark.parametrize("index", [pd.RangeIndex(1, 4, name="id"), pd.RangeIndex(30, 0, -10)])
def test_an_index_that_is_only_in_the_metadata_follows_its_rows(client, index):
    pd.DataFrame({"text": list("abc")}, index).to_parquet("in.parquet", row_group_size=1)
    assert pq.read_schema("in.parquet").names == ["text"]
    job = submit(client, "in.parquet", limit=2, id_column=index.name)
    table = client.table(finish(client, job, lambda it: chat(it, it)), row_per_choice=True)
    pd.testing.assert_index_equal(table.to_pandas().index, index[:2].repeat(2))


def test_an_empty_cell_of_a_single_column_keeps_its_row(client):
    data = pd.DataFrame({"text": ["a", None, "", "b"]}).to_csv(index=False) + "\n \n"
    assert table_of(client, data)["text"].to_pylist() == ["a", "", "", "b"]
    assert client.status("job").empty_cells == {"text": 2}


def test_sparks_schema_is_not_left_to_hide_the_new_columns(client):
    given = pa.table({"text": ["a"]}, metadata={"org.apache.spark.sql.parquet.row.metadata": "{}"})
    assert not table_of(client, parquet_bytes(given)).schema.metadata


def test_many_categories_are_not_stored_with_every_batch(client):
    names = pa.array([f"{n * 7919:x}" * 4 for n in range(5000)]).dictionary_encode()
    given = pa.table({"text": ["a"] * 5000, "name": names})
    client.cancel(job := submit(client, io.BytesIO(parquet_bytes(given))))
    column = client.table(job)["name"]
    assert (column.type, column.to_pylist()) == (names.type, names.to_pylist())
    (part,) = Path("store").glob("jobs/job/work/*/rows/*")
    assert pa.ipc.open_stream(part.read_bytes()).read_all()["name"].nbytes < 2 * names.nbytes


def test_a_partitioned_folder_reads_as_in_duckdb(client):
    select = "select 'r' || n as text, n % 2 as odd, date '2024-01-31' as day, '007' as zip"
    layout = "format parquet, partition_by (odd, day, zip)"
    duckdb.sql(f"copy ({select} from range(4) t(n)) to 'in' ({layout})")
    Path("in/_SUCCESS").touch()
    Path("in/odd=0/.part.crc").write_text("x")
    results(client, finish(client, submit(client, "in")), "--format", "parquet")
    written = duckdb.sql(f"select text, odd, day, zip from '{TABLE}'").fetchall()
    assert written == [(f"r{n}", n % 2, date(2024, 1, 31), "007") for n in (0, 2, 1, 3)]
    assert written == duckdb.sql("from 'in/**/*.parquet'").select("text, odd, day, zip").fetchall()


@pytest.mark.parametrize("marker", ["_delta_log/0.json", ".hoodie/hoodie.properties"])
def test_a_folder_whose_log_says_which_files_count_is_refused(client, marker):
    Path("in", marker).parent.mkdir(parents=True)
    Path("in", marker).touch()
    Path("in/part-0.parquet").write_bytes(parquet_bytes({"text": ["deleted"]}))
    with pytest.raises(InputRefused, match="rows that were deleted"):
        submit(client, "in")


@pytest.mark.parametrize(
    ("first", "second", "kind", "values"),
    [
        (pa.array([1], pa.int8()), [2**40], pa.int64(), [1, 2**40]),
        ([None], [1.5], pa.float64(), [None, 1.5]),
        ([1], [1.5], pa.float64(), [1, 1.5]),
        ([2**53 + 1], [1.5], pa.string(), ["9007199254740993", "1.5"]),
        ([Decimal("0.10")], [1.5], pa.string(), ["0.10", "1.5"]),
        ([True], ["007"], pa.string(), ["true", "007"]),
        ([{"a": 1}], [{"b": "x"}], None, [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
    ],
)
def test_files_that_differ_get_a_type_that_changes_no_value(client, first, second, kind, values):
    files = {"text": ["a"], "x": first}, {"x": second, "y": [1], "text": ["b"]}
    table = folder_table(client, *files)
    assert table.column_names == ["text", "x", "y", *NEW]
    assert kind in (None, table["x"].type)
    assert (table["x"].to_pylist(), table["y"].to_pylist()) == (values, [None, 1])


@pytest.mark.parametrize("part_bytes", [1, rows.PART_BYTES])
def test_json_rows_are_typed_where_they_agree(client, monkeypatch, part_bytes):
    monkeypatch.setattr(rows, "PART_BYTES", part_bytes)
    given = [
        {"text": "a", "n": 1, "f": 1, "mixed": 1, "o": {"k": [1]}, "e": {}, "big": 2**63},
        {"text": "b", "f": 0.5, "mixed": "x", "o": {"k": []}, "e": {}, "big": 1, "late": True},
    ]
    lines = [*map(json.dumps, given), "{", '{"text": "\\ud83d", "n": 3}']
    table = table_of(client, "\n".join(lines)).drop_columns("error").to_pydict()
    assert table.pop("big")[:2] in ([2**63, 1], [str(2**63), "1"])
    assert table == {
        "text": ["a", "b", None, "\\ud83d"],
        "n": [1, None, None, 3],
        "f": [1, 0.5, None, None],
        "mixed": ["1", "x", None, None],
        "o": [{"k": [1]}, {"k": []}, None, None],
        "e": ["{}", "{}", None, None],
        "late": [None, True, None, None],
        "answer": ["A", "B", None, None],
        "error_code": [None, None, "invalid_json", "invalid_request"],
    }


def test_numbers_that_only_python_writes_are_read(client):
    given = {"text": 10**30 + 1, "n": 2**63 - 1, "none": float("nan"), "low": float("-inf")}
    (row,) = table_of(client, json.dumps([given])).to_pylist()
    digits = str(given["text"])
    assert list(row.values()) == [digits, 2**63 - 1, None, "-inf", digits, None, None]


def test_csv_cells_stay_text_and_broken_rows_keep_theirs(client):
    data = b',text,n,n,,\n0,a,007,1.50,,\n1,b\n2,caf\xe9,,\n3,"open,1,2\n'
    table = table_of(client, data).drop_columns(["answer", "error"])
    assert table.column_names == ["column_1", "text", "n", "n_2", "error_code"]
    assert [list(row.values()) for row in table.to_pylist()] == [
        ["0", "a", "007", "1.50", None],
        ["1", "b", None, None, None],
        ["2", "caf\\udce9", "", "", "invalid_request"],
        ["3", '"open', "1", "2", "invalid_request"],
    ]


def test_cells_beyond_the_header_are_kept(client):
    (row,) = table_of(client, "id,text\n1,one,too,many\n").to_pylist()
    assert (row["text"], row["error_code"]) == ("one,too,many", "invalid_request")


def test_a_limit_keeps_only_its_rows(client):
    table = table_of(client, parquet_bytes({"text": ["a", "b", "c"]}), limit=2)
    assert table.select(["text", "answer"]).to_pydict() == {
        "text": ["a", "b"],
        "answer": ["A", "B"],
    }


def test_requests_have_their_line_and_id_and_any_columns_of_their_file(client):
    messages = [{"role": "user", "content": "a"}]
    Path("in").mkdir()
    Path("in/a.jsonl").write_text(json.dumps({"custom_id": "x", "messages": messages}))
    Path("in/b.parquet").write_bytes(parquet_bytes({"messages": [messages], "split": [7]}))
    table = client.table(finish(client, submit(client, "in", template=None)))
    assert table.drop_columns(NEW[1:]).to_pylist() == [
        {"messages": None, "split": None, "line": 1, "custom_id": "x", "answer": "A"},
        {"messages": messages, "split": 7, "line": 2, "custom_id": "line-2", "answer": "A"},
    ]


@pytest.fixture
def three_parts(client, monkeypatch):
    monkeypatch.setattr(rows, "PART_BYTES", 1)
    Path("in.csv").write_text("text\na\nb\nc\n")
    return submit(client, "in.csv", shard_size=1)


def test_rows_are_at_hand_while_running_when_cancelled_and_after_a_retry(client, three_parts):
    def gist(job, **options):
        return [tuple(row.values())[:3] for row in client.table(job, **options).to_pylist()]

    assert client.table(three_parts, partial=True).shape == (0, 4)
    finish(client, three_parts, shards=[1])
    assert gist(three_parts, partial=True) == [("b", "B", None)]
    client.cancel(three_parts)
    cancelled = (None, "batch_cancelled")
    assert gist(three_parts) == [("a", *cancelled), ("b", "B", None), ("c", *cancelled)]
    retry = client.retry(three_parts)
    client.delete(three_parts)
    assert gist(finish(client, retry)) == [(text, text.upper(), None) for text in "abc"]


@pytest.mark.parametrize(
    ("harm", "words"),
    [(lambda path: path.write_bytes(b"x"), "is damaged"), (Path.unlink, "has been deleted")],
)
def test_damaged_rows_are_named_and_can_be_restored(client, three_parts, harm, words):
    job = finish(client, three_parts)
    (part,) = Path("store").glob("jobs/job/work/*/rows/*2-*")
    harm(part)
    with pytest.raises(Damaged, match=f"{part.name} {words}: it held the input's rows 2 to 2"):
        results(client, job, "--format", "parquet")
    assert {path.name for path in Path("out").iterdir()} == set(FILES)
    (finding,) = find_damage(client.store, thorough=True)
    assert part.name in finding.message
    with pytest.raises(Damaged, match=words):
        client.table(client.retry(job))

    assert words in results(client, job, "--format", "parquet", "--partial")
    rest = duckdb.sql(f"select text, line, answer from '{TABLE}'").fetchall()
    assert rest == [("a", 1, "A"), (None, 2, "B"), ("c", 3, "C")]
    submit(client, "in.csv", shard_size=1)
    assert client.table(job)["text"].to_pylist() == ["a", "b", "c"]


def test_answers_outlive_their_jobs_definition(client, three_parts):
    job = finish(client, three_parts)
    Path("store/jobs/job/job.json").write_text("x")
    shutil.rmtree("store/jobs/job/work")
    assert "job.json is lost" in results(client, job, "--format", "csv")
    assert [row["answer"] for row in csv_rows()] == ["A", "B", "C"]


def test_a_refused_input_leaves_no_rows(client, monkeypatch):
    monkeypatch.setattr(rows, "PART_BYTES", 1)
    with pytest.raises(InputRefused, match="cut short"):
        client.submit(io.BytesIO(b'[{"a": 1}, {"a": 2},'), options=JobOptions(template="{{ a }}"))
    assert not [*client.store.entries("jobs/"), *client.store.entries("index/")]


@pytest.mark.parametrize("release", RELEASES)
def test_a_job_of_an_earlier_release_has_a_table(tmp_path, release):
    unpack(release, tmp_path)
    client = Client("store")
    results(client, "finished", "--format", "parquet")
    frame = pd.read_parquet(TABLE)
    assert list(frame) == ["line", "custom_id", *NEW]
    expected = [(it["line"], it["error"] is None) for it in client.results("finished")]
    assert list(zip(frame["line"], frame["answer"].notna(), strict=True)) == expected
