import pytest

from batchmill.worker.engine.request import RequestFailed, SamplingParams
from testkit.asking import HELLO, Puppet
from testkit.models import TOKENS, tiny_model

CONTEXT, LOGITS = 512, 288
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
HISTORY = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "12"}]},
]


def failure(model, body):
    with pytest.raises(RequestFailed) as caught:
        model.prepare(body)
    return caught.value.code, caught.value.param


def test_defaults_are_openais(plain):
    text, chat = plain.engine_request({"prompt": "a"}), plain.engine_request(HELLO)
    assert text.sampling == chat.sampling == SamplingParams(temperature=1, top_p=1, top_k=0, seed=0)
    assert (text.max_tokens, chat.max_tokens) == (16, CONTEXT - len(chat.prompt))


def test_seeds_differ_between_choices_and_follow_the_request_first(plain):
    def seeds(body, job_seed):
        return [each.sampling.seed for each in plain.prepare(body, job_seed).engine_requests]

    body = {"prompt": ["a", "a"], "n": 3}
    assert len({*seeds(body, 1), *seeds(body, 2)}) == 12
    assert seeds(body | {"seed": 7}, 1) == 2 * seeds({"prompt": "a", "n": 3, "seed": 7}, 2)


def test_every_end_of_sequence_id_stops(tmp_path):
    model = Puppet(tiny_model(tmp_path, eos_token_id=[0, 9, -1, LOGITS]))
    assert model.engine_request(HELLO | {"stop_token_ids": [5]}).stop_token_ids == {0, 2, 5, 9}
    ignoring = HELLO | {"stop_token_ids": [5], "ignore_eos": True}
    assert model.engine_request(ignoring).stop_token_ids == {5}


@pytest.mark.parametrize(
    ("length", "fields", "max_tokens"),
    [
        (CONTEXT, {"max_tokens": 0, "echo": True}, 0),
        (CONTEXT - 1, {}, 1),
        (CONTEXT - 5, {"max_tokens": 5}, 5),
        (1, {"min_tokens": 20}, 20),
    ],
)
def test_a_request_may_fill_the_context_exactly(plain, length, fields, max_tokens):
    assert plain.engine_request({"prompt": [5] * length, **fields}).max_tokens == max_tokens


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * CONTEXT},
        {"prompt": [5] * (CONTEXT - 5), "max_tokens": 6},
        {"prompt": [5] * (CONTEXT + 1), "max_tokens": 0},
        {"prompt": ["fits", "x" * CONTEXT]},
        {"prompt": "x" * 5_000_000},
        {"messages": [{"role": "user", "content": "x" * CONTEXT}]},
    ],
    ids=range(6),
)
def test_a_request_beyond_the_context_fails(plain, body):
    assert failure(plain, body) == ("context_length_exceeded", next(iter(body)))


def test_truncation_keeps_the_end(plain):
    assert plain.prompt({"prompt": "x" * 10**6 + "abc", "truncate_prompt_tokens": 3}) == "abc"
    assert plain.prompt({"prompt": "ab", "truncate_prompt_tokens": 3}) == "ab"
    body = {"prompt": list(range(3, 200)) * 5, "truncate_prompt_tokens": -1, "max_tokens": 12}
    assert plain.engine_request(body).prompt == body["prompt"][-(CONTEXT - 12) :]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [1, LOGITS]},
        {"prompt": [[1], [-1]]},
        {"prompt": [2**63]},
        {"logit_bias": {str(LOGITS): -1}},
        {"logit_bias": {str(TOKENS): 1}},
        {"stop_token_ids": [LOGITS]},
    ],
)
def test_a_token_id_out_of_range_fails_anywhere(plain, fields):
    assert failure(plain, {"prompt": "a", **fields}) == ("invalid_request", *fields)


def test_an_empty_prompt_needs_a_start_token(plain, sentencepiece):
    assert failure(plain, {"prompt": ""}) == ("invalid_request", "prompt")
    assert sentencepiece.engine_request({"prompt": ""}).prompt == [1]


def test_a_chat_has_one_bos(sentencepiece):
    assert sentencepiece.prompt(HELLO) == "<s>[user] Hello</s>"
    assert sentencepiece.engine_request(HELLO | {"add_special_tokens": True}).prompt.count(1) == 1


def test_a_developer_is_the_system(plain):
    prompt = plain.prompt({"messages": [{"role": "developer", "content": "Be brief"}]})
    assert prompt == "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>assistant\n"


def test_a_templates_refusal_is_passed_on(sentencepiece):
    with pytest.raises(RequestFailed, match="No system messages"):
        sentencepiece.prepare({"messages": [{"role": "system", "content": "a"}]})


def test_a_model_with_no_template_still_completes(tmp_path):
    (tiny_model(tmp_path) / "tokenizer_config.json").write_text("{}")
    assert failure(Puppet(tmp_path), HELLO) == ("invalid_request", "messages")
    assert Puppet(tmp_path).prompt({"prompt": "a"}) == "a"


def test_tool_call_history_reaches_the_prompt(plain, hermes):
    call, reply = '{"name": "f", "arguments": {"a": 1}}', "<|im_end|>\n<|im_start|>tool\n12<"
    assert f"assistant\n{call}{reply}" in plain.prompt({"messages": HISTORY})
    assert f"<tool_call>\n{call}\n</tool_call>{reply}" in hermes.prompt({"messages": HISTORY})


def test_arguments_nested_too_deeply_fail_their_line(plain, hermes):
    call = {"function": {"name": "f", "arguments": "[" * 1020 + "]" * 1020}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert failure(plain, body) == failure(hermes, body) == ("invalid_request", "messages")


def with_template(folder, source):
    (tiny_model(folder) / "chat_template.jinja").write_text(source)
    return Puppet(folder)


def test_a_tools_reply_is_never_dropped_in_silence(tmp_path):
    source = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
    model = with_template(tmp_path, source)
    assert model.prompt(HELLO) == "Hello"
    assert failure(model, {"messages": HISTORY}) == ("unsupported_parameter", "messages")


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in 'x' * 99999 %}{% for b in 'x' * 99999 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) or '' }}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_would_never_end_fails_its_line(tmp_path, monkeypatch, endless):
    monkeypatch.setattr("batchmill.worker.tokenizing.chat_template.MAX_STEPS", 200_000)
    model = with_template(tmp_path, f"{{% if stall %}}{endless}{{% endif %}}{{{{ 1 + 1 }}}}")
    with pytest.raises(RequestFailed, match="more than 200,000 steps"):
        model.prepare(HELLO | {"chat_template_kwargs": {"stall": True}})
    assert model.prompt(HELLO) == "2"


def test_a_template_nested_too_deeply_is_the_models_fault(tmp_path):
    model = with_template(tmp_path, "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}")
    assert failure(model, HELLO) == ("model_load_failed", "model")


def test_tools_are_shown_as_they_were_written(hermes):
    tool = {"type": "function", "function": {"parameters": {}, "strict": None, "name": "é"}}
    shown = '{"type": "function", "function": {"parameters": {}, "name": "é"}}'
    assert shown in hermes.prompt(HELLO | {"tools": [tool]})


def test_template_arguments_reach_the_template(hermes):
    without = HELLO | {"chat_template_kwargs": {"enable_thinking": False}}
    assert hermes.prompt(without) == hermes.prompt(HELLO) + "<think></think>"
    hijack = HELLO | {"chat_template_kwargs": {"messages": []}}
    assert failure(hermes, hijack) == ("invalid_request", "chat_template_kwargs")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"documents": [{"text": "a"}]},
        {"reasoning_effort": "low"},
    ],
)
def test_what_the_template_would_ignore_is_refused(plain, fields):
    assert failure(plain, HELLO | fields) == ("unsupported_parameter", *fields)


def test_the_last_message_can_be_continued(plain, sentencepiece):
    body = {"messages": [{"role": "assistant", "content": "So "}], "continue_final_message": True}
    assert plain.prompt(body) == "<|im_start|>assistant\nSo "
    assert sentencepiece.prompt(body) == "<s>[assistant] So"
    assert plain.prompt(HELLO | {"add_generation_prompt": False}).endswith("Hello<|im_end|>\n")
