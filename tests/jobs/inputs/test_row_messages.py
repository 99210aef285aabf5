"""Columns in the messages of --set, and the count of empty cells."""

import json

import pytest

from batchmill.jobs import Client, JobOptions
from batchmill.jobs.cli.report import summary
from batchmill.jobs.inputs import GoodLine, InputError
from batchmill.jobs.schedules import editing
from batchmill.jobs.state import catalog
from batchmill.jobs.submit.sources import input_files
from batchmill.jobs.submit.validation import validate
from testkit.reading import read

TABLE = "Target Language,text,note\nFrench,Hello,{{ 7*7 }}\n"
GAPS = "id,text,note,unread\n1,a,,\n2, ,,\n3,c,x,\n"


def system(content):
    return {"messages": [{"role": "system", "content": content}]}


def openings(content, data=TABLE):
    return [
        json.loads(line.body)["messages"][0]["content"]
        if isinstance(line, GoodLine)
        else line.message
        for line in read(data, template="{{ text }}", set=system(content))
    ]


@pytest.mark.parametrize(
    ("content", "sent"),
    [
        ("Into {{ target_language }}.", "Into French."),
        ('Into {{ row["Target Language"] | upper }}.', "Into FRENCH."),
        ("{% if note %}Mind {{ note }}.{% endif %}", "Mind {{ 7*7 }}."),
        ('{{ text }} as {{"a": {"b": 1}}} {# or {%', 'Hello as {{"a": {"b": 1}}} {# or {%'),
        ("Keep {{ name }} in {{ text }}.", "Keep {{ name }} in Hello."),
        ("{% raw %}{{ text }}{% endraw %}", "{{ text }}"),
        ([{"type": "text", "text": "{{ text }}"}], [{"type": "text", "text": "Hello"}]),
    ],
)
def test_a_message_takes_the_rows_cells(content, sent):
    assert openings(content) == [sent]


@pytest.mark.parametrize(
    "content",
    [
        'Reply as {"a": {"b": 1}}.',
        'Reply as {{"a": 1}}.',
        'Such as {{"a"}} or {{1}},\r\nwith {# this #}.',
        "Keep {{name}} and {{user.first}}.",
        "Explain {% for x in items %}{{ x }}{% endfor %}.",
        "{{" * 2000 + "x" + "}}" * 2000,
    ],
)
def test_braces_that_name_no_column_stay_as_they_are(content):
    assert openings(content) == [content]


def test_a_row_that_lacks_the_cell_fails_alone():
    first, short, last = openings("{{ note }}", "text,note\na,1\nb\nc,3\n")
    assert (first, last) == ("1", "3")
    assert "lacks a cell that --set messages uses: 'note'" in short


@pytest.fixture
def gaps(tmp_path):
    (tmp_path / "gaps.csv").write_text(GAPS)
    return tmp_path / "gaps.csv"


@pytest.mark.parametrize(
    ("template", "content", "counts"),
    [
        ("{{ id }}", "None", {}),
        ("{{ TEXT }}{{ text }}", "{{ note }} {{ text }}", {"text": 1, "note": 2}),
        ("{{ id }}{{ row.note }}", "None", {"note": 2}),
        ("{{ id }}{{ row }}", "None", {"text": 1, "note": 2, "unread": 3}),
    ],
)
def test_the_manifest_counts_the_empty_cells_that_were_read(
    tmp_path, gaps, template, content, counts
):
    client = Client(str(tmp_path / "store"))
    job = client.submit(gaps, options=JobOptions(model="m", template=template, set=system(content)))
    assert client.cancel(job).empty_cells == counts
    assert client.status(client.retry(job)).empty_cells == counts
    stored = catalog.load(client.store, job)
    assert (stored.format, b'"cells"' in stored.encode()) == (1, bool(counts))


def test_the_summary_and_validate_tell_of_empty_cells_and_misspelt_columns(tmp_path, gaps):
    client, messages = Client(str(tmp_path / "store")), system("{{ note }} {{ noet }}")
    options = JobOptions(model=str(tmp_path), template="{{ text }}", set=messages)
    report = validate(input_files(gaps), options)
    assert report.empty_cells == {"note": 2, "text": 1}
    empty, absent = report.warnings
    assert "3 empty cells: 2 in 'note', 1 in 'text'" in empty
    assert "no column 'noet' in 3 of the rows" in absent
    text = summary(client.status(client.submit(gaps, options=options)))
    assert f"Warning: {empty}" in text and f"Warning: {absent}" in text


@pytest.mark.parametrize(("content", "format"), [("{{ note }}", 2), ('{"a": {}}', 1)])
def test_the_first_release_declines_a_schedule_that_it_would_not_fill(
    tmp_path, gaps, content, format
):
    draft = editing.draft("daily", "0 2 * * *", "UTC", str(gaps), False)
    options = JobOptions(model="m", template="{{ text }}", set=system(content))
    assert editing.add(Client(str(tmp_path / "store")).store, draft, options).format == format


def test_a_query_rules_out_other_kinds_of_answer():
    with pytest.raises(InputError, match="cannot be combined"):
        read(TABLE, template="{{ text }}", labels="a,b", set={"query": "{{ note }}"})
