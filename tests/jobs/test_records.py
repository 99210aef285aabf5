"""The encoding of records."""

import orjson
import pytest

from batchmill.jobs import records


@pytest.mark.parametrize("lookalikes", [0, 3, 5000])
def test_no_record_holds_a_line_separator_however_far_in(lookalikes):
    """These letters end in the same bytes as the separators."""
    body = {"text": "Åèé" * lookalikes + "x" * 5000 + "\x85\u2028\u2029"}
    (line,) = records.result("job", records.Line(1, "a", None), body).text.decode().splitlines()
    assert orjson.loads(line)["response"]["body"] == body
