"""What `submit` makes of Python's own values, and of tables."""

import datetime
import io
import json
import subprocess
import sys
from decimal import Decimal

import duckdb
import jsonschema
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import BaseModel

from batchmill.jobs import InputRefused, JobOptions
from batchmill.jobs.inputs import BadLine, read_lines
from batchmill.jobs.submit.sources import files_of
from testkit.tables import finish

LINE = json.dumps({"custom_id": "own", "body": {"prompt": "raw"}})
COLUMNS = {"id": [7, 8], "text": ["good", "bad"]}


def lines(input, model="m", **options):
    options = JobOptions(model=model, **options)
    return list(read_lines(*files_of(input, options)))


def prompts(input, **options):
    """Each line's last message, or its error's code."""

    def prompt(line):
        if isinstance(line, BadLine):
            return line.code
        body = json.loads(line.body)
        return body["messages"][-1]["content"] if "messages" in body else body

    return [prompt(line) for line in lines(input, **options)]


def test_a_string_is_a_prompt_whatever_it_looks_like():
    texts = ["Hello", " two\nlines ", "", "42", "[1]", '{"title": "x"}', "{no", "{{ x }}", "a.csv"]
    assert prompts(texts) == prompts(iter(texts)) == prompts(np.array(texts)) == texts


def test_a_line_of_json_stays_a_request_even_if_it_is_broken():
    raw = {"prompt": "raw", "model": "m"}
    items = [LINE + "\n", "\n", LINE[:-3], LINE.encode(), "Hello", {"prompt": "raw"}]
    assert prompts(items) == [raw, "invalid_json", raw, "Hello", raw]
    assert prompts(io.StringIO(f"{LINE}\nHello\n")) == [raw, "invalid_json"]
    assert prompts(["{no"], model=None) == ["invalid_json"]


def test_a_string_follows_the_job_options():
    system = {"role": "system", "content": "Be brief."}
    (line,) = lines(["Hi"], set={"messages": [system]})
    assert json.loads(line.body)["messages"] == [system, {"role": "user", "content": "Hi"}]
    assert prompts(["Hi", '{"text": "a row"}'], template="<{{ text }}>") == ["<Hi>", "<a row>"]


@pytest.mark.parametrize("input", [{"prompt": "a"}, COLUMNS, b"{}", 3, None])
def test_what_is_no_list_of_lines_is_refused(input):
    with pytest.raises(InputRefused, match=f"cannot be of type {type(input).__name__}"):
        lines(input)


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).set_index("id"),
        lambda columns: pd.DataFrame(columns).set_index("id", drop=False),
        lambda columns: pd.DataFrame(columns).set_index("id")["text"],
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        pl.DataFrame,
        pl.LazyFrame,
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(max_chunksize=1),
        lambda _: duckdb.sql("FROM (VALUES (7, 'good'), (8, 'bad')) AS t(id, text)"),
    ],
)
def test_each_kind_of_table_gives_its_rows(make):
    found = lines(make(COLUMNS), template="{{ text }}", id_column="id")
    assert [line.custom_id for line in found] == ["7", "8"]
    assert prompts(make(COLUMNS), template="Is {{ text }}?") == ["Is good?", "Is bad?"]


@pytest.mark.parametrize(
    "make", [pd.Series, pl.Series, pa.array, lambda it: pa.chunked_array([it])]
)
def test_a_column_holds_prompts_or_the_text_of_a_template(make):
    assert prompts(make(["a", None, LINE, "", "{{ b }}"])) == ["a", "", LINE, "", "{{ b }}"]
    assert prompts(make([LINE])) == [{"model": "m", "prompt": "raw"}]
    assert prompts(make(["a", "b"]), template="<{{ text }}>") == ["<a>", "<b>"]


@pytest.mark.parametrize("name", [None, 3, 'a "b" \\ é'])
def test_a_column_of_prompts_comes_back_with_its_index(client, name):
    column = pd.Series(["a", "b"], [9, 4], name=name)
    job = finish(client, client.submit(column, options=JobOptions(model="m")))
    assert client.table(job).to_pandas()["answer"].to_dict() == {9: "A", 4: "B"}


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        ([datetime.date(2020, 1, 1), 45000], ["2020-01-01", "45000"]),
        ([datetime.datetime(2020, 1, 1), 5], ["2020-01-01 00:00:00", "5"]),
        (
            [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5, 6)],
            ["2020-01-01", "2020-01-01 05:06:00"],
        ),
        (
            [pd.Timestamp("2020-01-01 05:00", tz="Asia/Tokyo"), datetime.datetime(2020, 1, 1, 5)],
            ["2020-01-01 05:00:00+0900", "2020-01-01 05:00:00"],
        ),
        ([1.5, True], ["1.5", "true"]),
    ],
)
def test_no_cell_of_a_mixed_column_is_forced_into_another_s_type(cells, texts):
    assert prompts(pd.Series(cells, dtype=object), template="{{ text }}") == texts


def test_a_frame_with_no_template_holds_requests_or_is_refused():
    frame = pd.DataFrame({"messages": [[{"role": "user", "content": "Hi"}]], "max_tokens": [3]})
    assert prompts(frame) == ["Hi"]
    with pytest.raises(InputRefused, match="template"):
        lines(pd.DataFrame(COLUMNS))


def odd_frame():
    cells = [[1, "a", "x", 1j, {}, 2**70, "t"], ["two", "b", "y", 2j, {}, None, b"\xff"]]
    names = [0, "dup", "dup", ("a", "b"), "empty", "huge", "bytes"]
    return pd.DataFrame(cells, columns=names, index=[5, "k"])


def test_odd_names_and_mixed_columns_are_read_and_the_frame_is_left_alone():
    frame = odd_frame()
    template = '{{ row["0"] }} {{ dup }} {{ row["dup.1"] }} {{ a_b }} {{ huge }}'
    assert prompts(frame, template=template) == [f"1 a x 1j {2**70}", "two b y 2j "]
    pd.testing.assert_frame_equal(frame, odd_frame())


def test_a_frame_and_its_records_give_the_same_prompts():
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["2025-01-02 03:04:05", None]),
            "day": [datetime.date(2025, 1, 2), None],
            "price": [Decimal("1.50"), None],
            "score": [0.5, np.nan],
            "count": pd.array([3, None], "Int64"),
            "vector": [np.array([1, 2]), np.array([3])],
        }
    )
    template = "|".join(f"{{{{ {name} }}}}" for name in frame)
    expected = ["2025-01-02 03:04:05|2025-01-02|1.50|0.5|3|[1,2]", "|||||[3]"]
    assert prompts(frame, template=template) == expected
    assert prompts(frame.to_dict("records"), template=template) == expected


class Part(BaseModel):
    name: str


class Order(BaseModel):
    parts: list[Part]


def test_a_class_is_a_schema_that_allows_no_other_keys():
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    tool = {"type": "function", "function": {"name": "f", "parameters": Order}}
    requests = [chat | {"response_format": Order}, chat | {"guided_json": Order}]
    requests += [{"body": chat | {"tools": [tool]}}, {"input": "Hi", "text": {"format": Order}}]
    found = [*lines(requests), *lines([chat], set={"response_format": Order})]
    own, guided, tools, responses, default = (json.loads(line.body) for line in found)
    schema = own["response_format"]["json_schema"]["schema"]
    assert default == own
    assert guided["guided_json"] == tools["tools"][0]["function"]["parameters"] == schema
    assert responses["text"]["format"]["schema"] == schema
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"parts": [{"name": "a"}]})
    assert not validator.is_valid({"parts": [{"name": "a", "invented": 1}]})


def test_the_same_table_under_one_id_is_one_job(client):
    options = JobOptions(model="m", template="{{ text }}")
    for _ in range(2):
        client.submit(pd.DataFrame(COLUMNS), id="once", options=options)
    assert [job.request_counts.total for job in client.jobs()] == [2]


def test_prompts_need_no_library_of_tables(tmp_path):
    program = f"""
import sys
from batchmill.jobs import Client, JobOptions
Client({str(tmp_path)!r}).submit(["Hi"], options=JobOptions(model="m"))
assert not {{"pandas", "polars", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2),
        pd.RangeIndex(10, 12),
        pd.Index([9, 4]),
        pd.to_datetime(["2025-01-01", "2025-01-02"]).rename("day"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)], names=["group", None]),
    ],
)
def test_a_frame_comes_back_with_its_index_and_its_types(client, index):
    frame = pd.DataFrame(COLUMNS | {"kind": pd.Categorical(["x", "y"])}, index=index)
    frame["count"] = pd.array([1, None], "Int64")
    job = client.submit(frame, options=JobOptions(model="m", template="{{ text }}"))
    client.cancel(job)
    back = client.table(job).to_pandas()
    pd.testing.assert_frame_equal(back[frame.columns], frame)
    assert list(back.columns[len(frame.columns) :]) == ["answer", "error_code", "error"]
