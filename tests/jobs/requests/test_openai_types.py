"""Rarer shapes that the openai package's types allow."""

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from batchmill.jobs.endpoints import parse_request
from testkit.reading import check

USER = {"role": "user", "content": "Hi"}
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")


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


def test_the_role_function_and_its_call_are_a_tools_reply_and_call():
    call = {"name": "f", "arguments": "{}"}
    old = [{"role": "assistant", "function_call": call}, {"role": "function", "content": "1"}]
    _, asked, reply = parsed(messages=[USER, *old]).messages
    assert (asked.tool_calls[0].function.name, reply.role, reply.content) == ("f", "tool", "1")
    assert reply.tool_call_id == asked.tool_calls[0].id is not None


def allowing(*tools, mode="required"):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_allowed_tools_leaves_only_those_tools():
    narrowed = parsed(tools=[F, G], tool_choice=allowing(G))
    assert narrowed == parsed(tools=[G], tool_choice="required")


@pytest.mark.parametrize(
    ("choice", "words"), [(allowing(G), "allows 'g'"), (allowing(F, mode="any"), "'mode'")]
)
def test_allowed_tools_are_checked(choice, words):
    line = check({"messages": [USER], "tools": [F], "tool_choice": choice})
    assert (line.param, words in line.message) == ("tool_choice", True)


def test_mistrals_random_seed_is_the_seed():
    assert parsed(random_seed=5).seed == parsed(random_seed=5, seed=5).seed == 5
    line = check({"messages": [USER], "random_seed": 5}, set={"seed": 6})
    assert parse_request(line.url, line.body).seed == 5
    for body in ({"random_seed": 5, "seed": 6}, {"random_seed": "five"}):
        assert check({"messages": [USER], **body}).param == "random_seed"
