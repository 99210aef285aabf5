import pytest

from batchmill.jobs import records
from batchmill.jobs.records import Line, Problem
from testkit.tables import as_csv


def answered(number, *choices, custom_id="a", source=None):
    body = {
        "id": "cmpl-1" if "text" in choices[0] else "chatcmpl-1",
        "choices": [choice | {"finish_reason": "stop"} for choice in choices],
        "usage": {"prompt_tokens": 3, "completion_tokens": 4},
    }
    return records.result("job", Line(number, custom_id, source), body).text


@pytest.fixture
def exported(client):
    job = client.submit([{"model": "echo", "prompt": "a"}])
    return lambda texts: as_csv(client, job, texts)


def test_each_line_is_one_row_in_input_order(exported):
    call = {"function": {"name": "f", "arguments": "{}"}}
    results = [
        answered(1, {"text": 'a,"b"\r\né'}, {"text": "c"}, source={"file": "t.csv", "row": 2}),
        answered(3, {"message": {"content": None, "tool_calls": [call]}}),
    ]
    failure = records.failure("job", Line(2, None, None), Problem("invalid_json", "Broken."))
    rows = exported([results[0], failure.text, results[1]])
    assert [list(row.values()) for row in rows] == [
        ["1", "a", 'a,"b"\r\né', "stop", "", "", "3", "4", '["c"]', "t.csv", "2"],
        ["2", "", "", "", "invalid_json", "Broken.", "", "", "", "", ""],
        ["3", "a", '[{"name":"f","arguments":"{}"}]', "stop", "", "", "3", "4", "", "", ""],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t1", "\r1", " \n=1"])
def test_no_cell_is_a_formula(exported, text):
    (row,) = exported([answered(1, {"text": text}, custom_id=text)])
    assert row["answer"] == row["custom_id"] == "'" + text


@pytest.mark.parametrize("text", ["-1.5", "a=b", " plain"])
def test_harmless_cells_are_left_alone(exported, text):
    assert exported([answered(1, {"text": text})])[0]["answer"] == text
