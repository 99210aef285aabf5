"""Rarer shapes that the openai package's types allow."""

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from batchmill.jobs.endpoints import parse_request
from testkit.reading import check

USER = {"role": "user", "content": "Hi"}


def parsed(**body):
    line = check({"messages": [USER], **body})
    return parse_request(line.url, line.body)


def test_a_parsed_answer_can_be_sent_back_as_history():
    answer = ParsedChatCompletionMessage[dict](
        role="assistant", content='{"a": 1}', parsed={"a": 1}
    )
    plain = {"role": "assistant", "content": answer.content}
    assert parsed(messages=[answer.model_dump(), USER]) == parsed(messages=[plain, USER])


def test_a_json_schema_without_a_schema_allows_any_object():
    named = parsed(response_format={"type": "json_schema", "json_schema": {"name": "any"}})
    assert named.answer_format == parsed(response_format={"type": "json_object"}).answer_format


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [{"role": "function", "name": "f", "content": "1"}]}, "use 'tool'"),
        ({"messages": [USER], "tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
    ],
)
def test_what_is_not_supported_says_so(body, words):
    line = check(body)
    assert (line.code, words in line.message) == ("unsupported_parameter", True)
