"""/v1/responses: what its requests stand for, and its answers in the openai package's types."""

import json

import pytest
from openai.types.responses import Response, ResponseInputItem
from pydantic import TypeAdapter

from batchmill.jobs.endpoints import ENDPOINTS, outline_answer
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.serving.engine_server import EngineServer
from testkit.asking import as_openai, request_for
from testkit.models import tiny_model
from testkit.reading import check
from testkit.running import run_to_end
from testkit.serving import in_thread
from testkit.tables import as_csv

URL = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SCHEMA |= {"additionalProperties": False}
FUNCTION = {"name": "lamp", "description": "Switch it.", "parameters": SCHEMA}
TOOL = {"type": "function", **FUNCTION}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
USER = {"role": "user", "content": "Dark here"}
CALL = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'


def respond(model, body, output, finish_reason="stop"):
    completion = Completion(model.tokenizer.encode(output, False), finish_reason, cached_tokens=3)
    return as_openai(model.frontend.render(model.prepare(body), [completion]))


@pytest.mark.parametrize(
    ("fields", "chats"),
    [
        (
            {"instructions": "Whisper.", "max_output_tokens": 7, "top_k": 3, "seed": 9},
            {"messages": [{"role": "system", "content": "Whisper."}, USER], "max_tokens": 7}
            | {"top_k": 3, "seed": 9},
        ),
        ({"input": [USER | {"content": [{"type": "input_text", "text": "Dark here"}]}]}, {}),
        (
            {"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}},
            {"guided_json": SCHEMA},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"guided_json": {"type": "object"}}),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "name": "lamp"}},
            {"tools": [CHAT_TOOL], "tool_choice": {"function": {"name": "lamp"}}},
        ),
        (
            {
                "tools": [TOOL | {"name": "fan"}, TOOL],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [TOOL]},
            },
            {"tools": [CHAT_TOOL], "tool_choice": "required"},
        ),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, {"reasoning_effort": "none"}),
        ({"thinking_token_budget": 4}, {"thinking_token_budget": 4}),
        ({"store": True, "truncation": "disabled", "include": [], "reasoning": {}}, {}),
    ],
)
def test_a_request_runs_as_its_chat(hermes, fields, chats):
    body = {"input": "Dark here", **fields}
    assert hermes.engine_request(body) == hermes.engine_request({"messages": [USER], **chats})
    respond(hermes, body, "{", "length")  # the settings that it repeats have OpenAI's types


def test_the_output_is_the_next_requests_input(hermes):
    body = {"input": [USER], "tools": [TOOL]}
    answer = respond(hermes, body, f"One moment.\n{CALL}\n{CALL}")
    assert [item["type"] for item in answer["output"]] == ["message", *["function_call"] * 2]
    assert len({item["id"] for item in answer["output"]}) == 3
    assert answer == respond(hermes, body, f"One moment.\n{CALL}\n{CALL}")
    assert ENDPOINTS[URL].count(answer).finish_reasons == ["tool_calls"]
    TypeAdapter(list[ResponseInputItem]).validate_python(answer["output"], strict=True)

    ids = [item["call_id"] for item in answer["output"][1:]]
    replies = [{"type": "function_call_output", "call_id": id_, "output": "lit"} for id_ in ids]
    function = {"name": "lamp", "arguments": '{"on": true}'}
    calls = [{"id": id_, "function": function} for id_ in ids]
    history = [USER, {"role": "assistant", "content": "One moment.", "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": id_, "content": "lit"} for id_ in ids]
    dumped = Response.model_validate(answer | {"created_at": 0}).model_dump()["output"]
    for output in (answer["output"], dumped):
        again = request_for(body | {"input": [USER, *output, *replies]})
        assert again.chat == request_for({"messages": history, "tools": [CHAT_TOOL]})


def test_reasoning_is_an_item_of_its_own_and_goes_back_in(hermes):
    answer = respond(hermes, {"input": [USER]}, "<think>\nIs it night?\n</think>\n\nLight a lamp.")
    thought, said = answer["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Is it night?"}]
    assert said["content"][0]["text"] == "Light a lamp."
    usage, (part,) = ENDPOINTS[URL].count(answer), ENDPOINTS[URL].answer_parts(answer)
    assert 0 < usage.reasoning_tokens < usage.completion_tokens
    assert (part.reasoning, part.text) == ("Is it night?", "Light a lamp.")
    _, turn, _ = request_for({"input": [USER, thought, said, USER]}).chat.messages
    assert (turn.reasoning, turn.content) == ("Is it night?", "Light a lamp.")


def test_an_answer_that_ends_while_thinking_is_marked(hermes):
    answer = respond(hermes, {"input": [USER]}, "<think>\nIs it", "length")
    assert [(it["type"], it["status"]) for it in answer["output"]] == [("reasoning", "incomplete")]
    assert ENDPOINTS[URL].count(answer).incomplete_reasoning == 1
    hermes.prepare({"input": [USER, *answer["output"], USER]})


def test_an_answer_that_is_cut_short_is_incomplete(plain):
    answer = respond(plain, {"input": "Hi"}, "in the", "length")
    assert answer["incomplete_details"] == {"reason": "max_output_tokens"}
    assert answer["status"] == answer["output"][0]["status"] == "incomplete"
    prompt_tokens = len(plain.engine_request({"input": "Hi"}).prompt)
    assert ENDPOINTS[URL].count(answer)[:4] == (prompt_tokens, 2, 3, ["length"])


def test_a_failure_names_the_requests_own_fields(plain):
    with pytest.raises(RequestFailed, match="lower 'max_output_tokens'") as caught:
        plain.prepare({"input": "Hi", "max_output_tokens": 99_999})
    assert caught.value.param == "input"
    broken = {"type": "json_schema", "schema": {"type": "no such type"}}
    with pytest.raises(RequestFailed) as caught:
        plain.prepare({"input": "Hi", "text": {"format": broken}})
    assert caught.value.param == "text"


@pytest.mark.parametrize(
    ("fields", "is_unsupported", "words"),
    [
        ({"previous_response_id": "resp_1"}, True, "earlier items in 'input'"),
        ({"conversation": "conv_1"}, True, "'conversation'"),
        ({"background": True}, True, "'background'"),
        ({"truncation": "auto"}, True, "'truncation'"),
        ({"prompt": {"id": "p"}}, True, "'prompt' is not supported"),
        ({"include": ["message.output_text.logprobs"]}, True, "'include'"),
        ({"max_tokens": 5}, True, "takes 'max_output_tokens'"),
        ({"n": 2}, True, "only by /v1/chat/completions"),
        ({"reasoning": {"summary": "detailed"}}, True, "'reasoning.summary'"),
        ({"tools": [{"type": "web_search"}]}, True, "'tools[0]' is of type 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, True, "'file_search'"),
        ({"input": [USER, {"type": "item_reference"}]}, True, "'input[1]' is of type 'item_ref"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, True, "'input_image'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, True, "encrypted_content"),
        ({"input": [{"type": "function_call_output"}]}, False, "'input[0].call_id' is required"),
        ({"input": [{"type": "reasoning"}]}, False, "'input' must not be empty"),
        ({"input": []}, False, "'input' must not be empty"),
        ({"input": 7}, False, "text or a list of items"),
        ({"input": ["a"]}, False, "'input[0]' should be an object"),
        ({"tools": [CHAT_TOOL]}, False, "up a level"),
        ({"tool_choice": {"type": "function", "name": "fan"}}, False, "'fan', which is not among"),
        ({"text": {"format": {"type": "json_schema"}}}, False, "'text.format.schema'"),
        ({"reasoning": {"effort": "vast"}}, False, "'reasoning.effort'"),
        ({"truncate_prompt_tokens": -2}, False, "'truncate_prompt_tokens' should"),
    ],
)
def test_the_rest_is_refused_by_name(fields, is_unsupported, words):
    line = check({"url": URL, "body": {"input": "Hi", **fields}})
    assert words in line.message
    assert (line.code == "unsupported_parameter", line.param) == (is_unsupported, *fields)


def test_a_batch_from_the_official_client_to_the_table_and_the_dashboard(tmp_path):
    model = tiny_model(tmp_path / "model")
    common = {"model": "small", "temperature": 0}
    schema = {"format": {"type": "json_schema", "name": "lamp", "schema": SCHEMA, "strict": True}}
    bodies = [
        common | {"instructions": "Whisper.", "input": "Name a river.", "max_output_tokens": 5},
        common | {"input": "On?", "text": schema, "metadata": {"k": "v"}},
        common | {"input": "On?", "tools": [TOOL], "tool_choice": {"name": "lamp"}},
    ]
    lines = [{"custom_id": f"r{at}", "url": URL, "body": body} for at, body in enumerate(bodies)]
    with in_thread(tmp_path / "store", aliases=[f"small={model}"]) as server:
        job = server.create("\n".join(map(json.dumps, lines)).encode(), endpoint=URL).id
        engine = EngineServer(MachineOptions(device="cpu", threads=1, kv_cache_mb=16))
        run_to_end(server.client, engine, job)
        batch = server.api.batches.retrieve(job)
        assert (batch.endpoint, batch.request_counts.completed) == (URL, 3)
        texts = server.api.files.content(batch.output_file_id).read().splitlines(keepends=True)
        page = server.http.get(f"/jobs/{job}/results").text

    answers = [json.loads(text)["response"]["body"] for text in texts]
    cut, shaped, called = responses = [Response.model_validate(a, strict=True) for a in answers]
    assert (cut.status, cut.usage.output_tokens) == ("incomplete", 5)
    assert (list(json.loads(shaped.output_text)), shaped.metadata) == (["on"], {"k": "v"})
    assert list(json.loads(called.output[0].arguments)) == ["on"]
    assert batch.usage.total_tokens == sum(each.usage.total_tokens for each in responses)
    assert "Whisper." in page and "Name a river." in page and "tool_calls" in page

    rows = as_csv(server.client, job)
    assert [row["finish_reason"] for row in rows] == ["length", "stop", "tool_calls"]
    assert rows[1]["answer"] == shaped.output_text
    endpoint, outline = outline_answer(texts[0])
    assert endpoint.count(outline).completion_tokens == 5
