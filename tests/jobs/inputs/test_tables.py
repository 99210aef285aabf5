import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchmill.jobs.inputs import GoodLine, InputError
from batchmill.jobs.inputs.items import MAX_LINE_BYTES
from testkit.reading import read

HEADER = ["id", "text", "note"]
CELLS = [["007", 'He said "hi", then; left', ""], ["b", "two\nlines é", "x"], ["c", "1.50", ""]]
EXPECTED = [(id_, f"Say: {text}") for id_, text, _ in CELLS]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in CELLS]


def table(rows=(HEADER, *CELLS), **dialect):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def prompts(data, template="Say: {{ text }}", id_column="id", **options):
    return [
        (line.custom_id, json.loads(line.body)["messages"][-1]["content"])
        if isinstance(line, GoodLine)
        else (line.custom_id, line.code)
        for line in read(data, template=template, id_column=id_column, **options)
    ]


FORMS = {
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "excel's hint": "sep=;\n" + table(delimiter=";"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "spaces after commas": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "bom and crlf": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": table().replace("\n", "\r"),
    "excel's unicode text": table(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "title": "Reviews, March\n\n" + table(),
    "empty rows": table([HEADER, [], CELLS[0], ["", "", ""], *CELLS[1:], [" "]]),
    "empty columns": table([[*row, "", ""] for row in (HEADER, *CELLS)]),
    "header in capitals": table([["ID ", "Text", "Note"], *CELLS]),
    "joined files": table([HEADER, CELLS[0], HEADER, *CELLS[1:]]),
    "jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "array": json.dumps(OBJECTS, indent=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_however_it_is_saved_a_table_gives_the_clean_result(form):
    assert prompts(FORMS[form]) == EXPECTED


def test_rows_are_counted_and_their_source_is_the_spreadsheets_row():
    lines = read(table([HEADER, [], *CELLS[1:]]), name="t.csv", template="{{ text }}")
    assert [line[:3] for line in lines] == [
        (1, {"file": "t.csv", "row": 3}, "line-1"),
        (2, {"file": "t.csv", "row": 4}, "line-2"),
    ]


@given(st.lists(st.text('{}%#7* ",;\t\n\\<&=é', min_size=1).filter(str.strip), max_size=4))
def test_cells_stay_text(texts):
    texts = ["{{ 7*7 }}", "{% for %}", *texts]
    expected = [(str(id_), f"Say: {text}") for id_, text in enumerate(texts)]
    assert prompts(table([["id", "text"], *enumerate(texts)])) == expected


def test_json_cells_are_written_as_json():
    row = {"id": 1, "a": None, "b": True, "c": ["é"], "d": {"e": 1.5}}
    template = "{{ a }}|{{ b }}|{{ c }}|{{ d.e }}"
    assert prompts(json.dumps(row), template) == [("1", '|true|["é"]|1.5')]


def test_any_column_name_can_be_used():
    data = "Review Text,range,a.b\nx,y,z\n"
    template = '{{ review_text }} {{ range }} {{ row["a.b"] }}'
    assert prompts(data, template, id_column=None) == [("line-1", "x y z")]


def test_default_messages_open_each_conversation():
    system = {"role": "system", "content": "Be brief."}
    (line,) = read("text\na", template="{{ text }}", set={"messages": [system]})
    assert json.loads(line.body)["messages"] == [system, {"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("row", "result"),
    [
        (b'x,"never closed', (None, "invalid_request")),
        (b"x,one,too,many", ("x", "invalid_request")),
        (b"x", ("x", "invalid_request")),
        (b",no id", (None, "invalid_request")),
        ("x,café".encode("cp1252"), ("x", "invalid_request")),
        (b"x," + b"a" * MAX_LINE_BYTES, (None, "line_too_large")),
    ],
    ids=["open quote", "long", "short", "no id", "cp1252", "huge"],
)
def test_a_broken_row_fails_alone(row, result):
    data = b"id,text,note\n" + row + b"\n" + table(CELLS).encode()
    assert prompts(data) == [result, *EXPECTED]


def test_plain_tsv_keeps_its_quotes():
    data = 'id\ttext\na\t"Hi" she said\nb\t"open\nc\t5" nail\n'
    assert prompts(data) == [
        ("a", 'Say: "Hi" she said'),
        ("b", 'Say: "open'),
        ("c", 'Say: 5" nail'),
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "{{ txt }}"}, "no column 'txt', only 'id', 'text', 'note'. Did you mean 'te"),
        ({"template": "{{ text }}", "id_column": "key"}, "no column 'key'"),
        ({"template": "{{ text"}, "not a valid template"),
        ({"template": "Say: {text}"}, "uses no column"),
        ({"id_column": "id"}, "needs --template"),
        ({"name": "rows.csv"}, "a table needs --template"),
    ],
)
def test_a_table_that_does_not_fit_its_options_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        read(table(), **options)


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(InputError, match="more than one column"):
        read("text,text\na,b", template="{{ text }}")


def test_a_header_in_another_encoding_is_named_as_the_cause():
    with pytest.raises(InputError, match="not UTF-8"):
        read("résumé\na".encode("cp1252"), template="{{ résumé }}")


def test_a_template_cannot_reach_python():
    assert prompts("id,text\na,b", "{{ text.__class__.__mro__ }}") == [("a", "invalid_request")]
