import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.completions import CompletionRequest
from batchmill.jobs.endpoints.responses import ResponsesRequest
from batchmill.jobs.inputs import BadLine, GoodLine
from batchmill.jobs.inputs.defaults import parse_defaults
from batchmill.jobs.requests.errors import InvalidRequest
from testkit.needs import ROOT
from testkit.reading import check, read

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TEXT = {"prompt": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
INVALID, UNSUPPORTED = "invalid_request", "unsupported_parameter"


def parsed(item, **options):
    line = check(item, **options)
    assert isinstance(line, GoodLine), line
    return parse_request(line.url, line.body)


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_an_envelope_and_a_bare_body_mean_the_same():
    body = CHAT | {"model": "own"}
    envelope = {"custom_id": "a", "method": "POST", "url": CHAT_URL, "body": body}
    line = check(envelope, model=None)
    assert line[:5] == (1, None, "a", CHAT_URL, "own")
    assert json.loads(line.body) == body
    assert check(body | {"custom_id": "a"}, model=None) == line
    assert check(envelope | {"url": "/chat/completions"}, model=None) == line
    assert check(envelope, model="other").model == "other"


@pytest.mark.parametrize(("given", "id_"), [(None, "line-1"), (7, "7"), (7.0, "7"), (0, "0")])
def test_ids_become_text(given, id_):
    assert check(TEXT | {"custom_id": given}).custom_id == id_


@pytest.mark.parametrize(
    ("item", "code", "param", "words"),
    [
        (TEXT | {"max_token": 1}, INVALID, "max_token", "Did you mean 'max_tokens'?"),
        (TEXT | {"Temperature": 1}, INVALID, "Temperature", "Did you mean 'temperature'?"),
        (TEXT | {"guided_json": '{"a":' * 999 + "1" + "}" * 999}, INVALID, "guided_json", "nested"),
        ({"promt": "Hi"}, INVALID, "promt", "Did you mean 'prompt'?"),
        ({"body": TEXT, "customid": "a"}, INVALID, "customid", "Did you mean 'custom_id'?"),
        ({"body": TEXT, "temperature": 0}, INVALID, "temperature", "into 'body'"),
        ({"messages": [{"role": "user", "contnt": ""}]}, INVALID, "messages", "mean 'content'"),
        ({"text": "Hi"}, INVALID, "messages", "--template"),
        ({"body": TEXT, "method": "GET"}, INVALID, "method", "POST"),
        ({"body": TEXT, "url": CHAT_URL}, INVALID, "url", COMPLETIONS_URL),
        ({"body": {"input": "Hi"}, "url": "/v1/moderations"}, UNSUPPORTED, "url", "moderations"),
        ({"input": "Hi", "output": "Hello"}, INVALID, "output", "--template"),
        ({"recordId": "a", "modelInput": CHAT}, INVALID, "modelInput", "Amazon Bedrock"),
        ({"custom_id": "a", "params": CHAT}, INVALID, "params", "Anthropic"),
        (TEXT | {"custom_id": True}, INVALID, "custom_id", "True"),
        (TEXT | {"custom_id": 10**30}, INVALID, "custom_id", "should be text"),
        (TEXT | {"max_tokens": "ten"}, INVALID, "max_tokens", "integer, not 'ten'"),
        (TEXT | {"max_tokens": True}, INVALID, "max_tokens", "integer"),
        (TEXT | {"max_tokens": 1.5}, INVALID, "max_tokens", "integer"),
        (TEXT | {"max_tokens": 1, "min_tokens": 2}, INVALID, "min_tokens", "limit of 1"),
        (TEXT | {"temperature": -1}, INVALID, "temperature", "0"),
        (TEXT | {"n": 0}, INVALID, "n", "1"),
        (TEXT | {"stop": ["a", ""]}, INVALID, "stop", "'stop[1]' must not be empty"),
        (TEXT | {"logit_bias": {"the": 1}}, INVALID, "logit_bias", "not a token id"),
        (TEXT | {"logit_bias": {"-1": 1}}, INVALID, "logit_bias", "not a token id"),
        (TEXT | {"logprobs": 21}, INVALID, "logprobs", "20"),
        (TEXT | {"truncate_prompt_tokens": 0}, INVALID, "truncate_prompt_tokens", "-1"),
        (TEXT | {"mirostat_tau": 3}, INVALID, "mirostat_tau", "mirostat_mode"),
        ({"prompt": []}, INVALID, "prompt", "empty"),
        ({"prompt": [1, "a"]}, INVALID, "prompt", "token ids"),
        ({"prompt": ["a"] * 9, "n": 128}, INVALID, "prompt", "1024"),
        ({"messages": []}, INVALID, "messages", "empty"),
        (saying(None), INVALID, "messages", "'messages[0].content' is required"),
        (CHAT | {"top_logprobs": 2}, INVALID, "top_logprobs", "'logprobs': true"),
        (CHAT | {"tool_choice": "required"}, INVALID, "tool_choice", "no 'tools'"),
        (CHAT | {"tool_choice": {"function": {"name": "g"}}}, INVALID, "tool_choice", "'g'"),
        (CHAT | {"response_format": {"type": "json_schema"}}, INVALID, "response_format", "given"),
        (CHAT | {"guided_regex": "a", "guided_json": {}}, INVALID, "guided_regex", "keep one"),
        (saying([{"type": "image_url", "image_url": {}}]), UNSUPPORTED, "messages", "image_url"),
        (saying([{"type": "input_audio"}]), UNSUPPORTED, "messages", "input_audio"),
        (CHAT | {"modalities": ["text", "audio"]}, UNSUPPORTED, "modalities", "not supported"),
        (CHAT | {"tools": [{"type": "web_search"}]}, UNSUPPORTED, "tools", "web_search"),
        (CHAT | {"echo": True}, UNSUPPORTED, "echo", COMPLETIONS_URL),
        (TEXT | {"tools": TOOLS}, UNSUPPORTED, "tools", CHAT_URL),
        (TEXT | {"use_beam_search": True}, UNSUPPORTED, "use_beam_search", "not supported"),
        (TEXT | {"suffix": "end"}, UNSUPPORTED, "suffix", "not supported"),
        (TEXT | {"best_of": 3}, UNSUPPORTED, "best_of", "'n'"),
        (TEXT | {"mirostat": 1}, UNSUPPORTED, "mirostat", "version 1"),
        (TEXT | {"zzz": 1}, UNSUPPORTED, "zzz", "not supported"),
    ],
)
def test_a_wrong_field_is_refused_by_name(item, code, param, words):
    line = check(item)
    assert (line.code, line.param) == (code, param)
    assert words in line.message


@pytest.mark.parametrize("name", [None, "", "x" * 1025], ids=["none", "empty", "endless"])
def test_a_line_needs_a_model(name):
    line = check(TEXT | {"model": name}, model=None)
    assert (line.code, line.param) == (INVALID, "model")


@pytest.mark.parametrize(
    ("item", "param", "custom_id"),
    [
        ({"custom_id": "a", "body": saying("cut \ud83d")}, "messages", "a"),
        (TEXT | {"custom_id": "a", "stop": ["\udc00"]}, "stop", "a"),
        (TEXT | {"custom_id": "a", "\ud800": 1}, "\\ud800", "a"),
        (TEXT | {"custom_id": "\ud83d"}, "custom_id", None),
    ],
)
def test_half_a_surrogate_pair_fails_its_line_in_valid_utf8(item, param, custom_id):
    line = check(item)
    assert (line.code, line.param, line.custom_id) == (INVALID, param, custom_id)
    assert b"surrogate" in line.message.encode()


@pytest.mark.parametrize(("schema", "least"), [(ChatRequest, CHAT), (CompletionRequest, TEXT)])
def test_null_means_absent(schema, least):
    assert parsed(dict.fromkeys(schema.known()) | least) == parsed(least)


def test_null_means_absent_inside_messages_too():
    dumped = {"role": "user", "content": "Hi", "name": None, "audio": None, "tool_calls": None}
    assert parsed({"messages": [dumped]}) == parsed(CHAT)


def test_fields_that_change_nothing_are_accepted():
    extra = {"user": "u", "metadata": {"a": "b"}, "store": True, "stream": True, "best_of": None}
    extra |= {"stream_options": {"include_usage": True}, "modalities": ["text"], "echo": False}
    assert parsed(CHAT | extra) == parsed(CHAT)


def test_every_field_of_openai_is_accounted_for():
    chat = chat_create_params.CompletionCreateParamsBase.__annotations__
    text = completion_create_params.CompletionCreateParamsBase.__annotations__
    assert chat.keys() <= ChatRequest.known()
    assert text.keys() <= CompletionRequest.known()


def test_the_docs_name_every_field():
    page = (ROOT / "docs" / "requests.md").read_text()
    fields = ChatRequest.known() | CompletionRequest.known() | ResponsesRequest.known()
    assert {field for field in fields if f"`{field}`" not in page} == set()


def test_spellings_of_one_thing_agree():
    assert parsed(TEXT | {"max_tokens": 16.0}).token_limit == 16
    assert parsed(CHAT | {"max_tokens": 9, "max_completion_tokens": 0}).token_limit == 0
    assert parsed(TEXT | {"stop": "ab"}).stop == ["ab"]
    assert parsed({"prompt": [1, 2]}).prompts == parsed({"prompt": [[1, 2]]}).prompts == [[1, 2]]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert parsed(saying(parts)) == parsed(saying("a\nb"))


def test_only_forced_json_counts_as_json():
    assert parsed(CHAT | {"response_format": {"type": "json_object"}}).wants_json
    assert parsed(TEXT | {"guided_json": '{"type": "array"}'}).wants_json
    assert parsed(CHAT | {"tools": TOOLS, "tool_choice": "required"}).wants_json
    assert not parsed(CHAT | {"tools": TOOLS, "response_format": {"type": "text"}}).wants_json
    assert not parsed(TEXT | {"guided_choice": ["a"]}).wants_json


def test_defaults_fill_only_the_gaps():
    defaults = {"max_completion_tokens": 5, "temperature": 0, "echo": True}
    own = parsed(CHAT | {"max_tokens": 9, "temperature": None}, set=defaults)
    assert (own.token_limit, own.temperature) == (9, 0)
    plain = parsed(TEXT | {"temperature": 0.5}, set=defaults)
    assert (plain.token_limit, plain.temperature, plain.echo) == (5, 0.5, True)


def test_set_takes_json_text_or_a_file(tmp_path):
    (tmp_path / "format").write_text('{"type": "json_object"}\r\n', encoding="utf-16")
    pairs = ["max_tokens=5", "stop=a=b", f"response_format=@{tmp_path / 'format'}"]
    expected = {"max_tokens": 5, "stop": "a=b", "response_format": {"type": "json_object"}}
    assert parse_defaults(pairs) == expected
    assert parse_defaults(["logprobs=3", "top_logprobs=2"]) == {"logprobs": 3, "top_logprobs": 2}


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ("max_token=5", "mean 'max_tokens'"),
        ("seed", "KEY=VALUE"),
        ("top_p=2", "'top_p' should"),
        ("stop=@/no/file", "Cannot"),
    ],
)
def test_a_wrong_set_is_refused_before_any_line(pair, words):
    with pytest.raises(InvalidRequest, match=words):
        parse_defaults([pair])


def test_sorting_by_key_brings_shared_prefixes_together():
    rng = random.Random(0)
    groups = [rng.randrange(6) for _ in range(200)]
    prompts = [
        "Common words. " * 50 + f"Example {group}. " * 60 + rng.randbytes(size).hex()
        for group, size in zip(groups, rng.choices(range(200), k=200), strict=True)
    ]
    lines = read("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    order = [groups[line.line - 1] for line in sorted(lines, key=lambda line: line.sort_key)]
    assert sum(a != b for a, b in pairwise(order)) == 5


NAMES = sorted(ChatRequest.known() | CompletionRequest.known())
INNER = ["role", "content", "type", "function", "name", "text", "json_schema", "schema", "3"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 10**20, 0.5, "", "user", "function", "text", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(st.sampled_from([CHAT, TEXT]), VALUES)
def test_any_value_in_any_field_is_accepted_or_refused(least, value):
    fields = [*NAMES, "url", "method", "body", "custom_id"]
    lines = read("\n".join(json.dumps(least | {field: value}) for field in fields))
    assert len(lines) == len(fields)
    for line in lines:
        if isinstance(line, BadLine):
            assert line.code in (INVALID, UNSUPPORTED)
            assert line.param
        else:
            assert parse_request(line.url, line.body).url == line.url
