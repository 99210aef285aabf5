import gzip
import io
import json
from contextlib import suppress
from datetime import datetime

import pyarrow as pa
import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.inputs import GoodLine, InputError, InputFile, read_lines
from batchmill.jobs.inputs.items import MAX_LINE_BYTES
from testkit.parquet import TYPES, every_type, parquet_bytes
from testkit.reading import gist, read

PLAIN = parquet_bytes({"id": ["a", "b"], "text": ["x", "y"]})
HELLO = [{"role": "user", "content": "Hello"}]


def prompts(lines):
    return [
        json.loads(line.body)["messages"][-1]["content"]
        if isinstance(line, GoodLine)
        else line.code
        for line in lines
    ]


@pytest.mark.parametrize("name", TYPES)
def test_a_template_writes_each_type_as_a_person_would(name):
    lines = read(parquet_bytes(every_type(), row_group_size=2), template=f"<{{{{ {name} }}}}>")
    assert prompts(lines) == [f"<{TYPES[name][2]}>", "<>", f"<{TYPES[name][2]}>"]
    assert [line.source["row"] for line in lines] == [1, 2, 3]


def test_numbers_and_structures_keep_their_meaning_in_a_template():
    data = parquet_bytes({"N": [2, 9], "a b": [{"c": [1, 2]}] * 2, "f": [float("nan"), 1.0]})
    template = '{{ n + 1 }} {{ row["a b"].c[1] }} {{ row.f is none }}'
    assert prompts(read(data, template=template)) == ["3 2 true", "10 2 false"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<{{ text | trim | upper }}{{ text.strip() }}{{ text[:5] }}>", "<>"),
        ("<{{ 'a' ~ text }}>", "<a>"),
        ("<{{ tags | join('+') }}>", "<x+>"),
        ("<{% for tag in none_of_them %}?{% endfor %}{{ author.name }}>", "<>"),
        ("{{ tags }} {{ tags | tojson }}", '["x",null] ["x", null]'),
        ("{{ text > 3 }} {{ 3 >= text }}", "false false"),
        ("{{ text or 'unknown' }} {{ text is none }}", "unknown true"),
    ],
)
def test_a_null_is_never_written_as_a_word(template, expected):
    columns = {"text": [None, "a"], "tags": [["x", None], []], "none_of_them": [None, ["a"]]}
    data = parquet_bytes(columns | {"author": [None, {"name": "a"}]})
    assert prompts(read(data, template=template))[0] == expected


@pytest.mark.parametrize(
    ("column", "expected"),
    [("huge", str(2**64 - 1)), ("day", "2024-02-29"), ("uuid", TYPES["uuid"][2]), ("blob", "ff00")],
)
def test_a_typed_column_gives_ids(column, expected):
    lines = read(parquet_bytes(every_type()), template="{{ id }}", id_column=column)
    assert [line.custom_id for line in lines] == [expected, None, expected]


def test_sparks_last_day_does_not_overflow():
    data = parquet_bytes({"until": [datetime(9999, 12, 31)]}, flavor="spark", store_schema=False)
    assert prompts(read(data, template="{{ until }}")) == ["9999-12-31 00:00:00"]


@pytest.mark.parametrize("data", [PLAIN, gzip.compress(PLAIN)], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", ["stdin", "rows.csv", "part-0.gz.parquet"])
def test_it_is_known_by_its_content_and_read_from_a_pipe(data, name):
    assert prompts(read(data, name, step=7, template="{{ text }}")) == ["x", "y"]


def test_partitions_are_columns():
    names = ["zip=007/n=1/a", "zip=a%2Fb/n=__HIVE_DEFAULT_PARTITION__/a", "zip=1/n=3/text=z/a"]
    files = [InputFile(name, lambda: io.BytesIO(PLAIN)) for name in names]
    options = JobOptions(model="m", template="{{ zip }} {{ n and n + 1 }} {{ text }}")
    assert prompts(read_lines(files, options))[::2] == ["007 2 x", "a/b  x", "1 4 x"]


def test_text_that_is_not_utf8_fails_its_own_row():
    text = pa.array([b"x", b"caf\xe9", b"y"]).view(pa.string())
    lines = read(parquet_bytes({"id": [1, 2, 3], "t": text}), template="{{ t }}", id_column="id")
    assert prompts(lines) == ["x", "invalid_request", "y"]
    assert (lines[1].custom_id, lines[1].message) == ("2", "The text in 't' is not UTF-8.")


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": [HELLO] * 2, "max_tokens": [5, None], "prompt": ["x"] * 2, "split": [1, 2]},
        {"messages": [json.dumps(HELLO)] * 2, "max_tokens": [5.0, float("nan")]},
        {"body": [{"messages": HELLO, "max_tokens": 5}, {"messages": HELLO}], "note": ["x"] * 2},
        {"body": [json.dumps({"messages": HELLO} | more) for more in ({"max_tokens": 5}, {})]},
    ],
    ids=["data set", "from pandas", "structs", "JSON text"],
)
def test_without_a_template_rows_are_requests(columns):
    lines = gist(read(parquet_bytes({"custom_id": ["a", "b"], **columns})))
    bodies = [(id_, {k: v for k, v in body.items() if v is not None}) for id_, body in lines]
    body = {"model": "m", "messages": HELLO}
    assert bodies == [("a", body | {"max_tokens": 5}), ("b", body)]


def test_a_request_that_is_too_large_fails_alone():
    lines = read(parquet_bytes({"prompt": ["a" * MAX_LINE_BYTES, "b"]}))
    assert gist(lines) == [("line-1", "line_too_large"), ("line-2", {"prompt": "b", "model": "m"})]


def test_no_flipped_bit_loses_rows_in_silence():
    data = parquet_bytes({"text": ["x", "y"]}, store_schema=False, write_statistics=False)
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        with suppress(InputError):
            assert len(read(damaged, "a.parquet", template="{{ text }}")) == 2, at


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (PLAIN, {"template": None}, "needs --template.*Its columns are 'id', 'text'"),
        (PLAIN, {"template": "{{ txt }}"}, "no column 'txt', only 'id', 'text'. Did you mean"),
        (PLAIN, {"input_format": "csv"}, "as CSV: it is a Parquet file"),
        (PLAIN[:-9], {}, "cut short"),
        (PLAIN[:6] + bytes(60) + PLAIN[66:], {}, "damaged"),
        (b"text\nx\n", {"input_format": "parquet"}, "as PARQUET: .*not Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", {"name": "a.parquet"}, "not Parquet"),
        (b"ARROW1\0\0" + PLAIN, {}, "an Arrow or Feather file; give Parquet"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_used_is_refused(data, options, words):
    with pytest.raises(InputError, match=words):
        read(data, **{"template": "{{ text }}"} | options)
