"""Requests through the real engine, against transformers on the same tiny model."""

import json
import math
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoTokenizer
from transformers.generation import logits_process

from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import PinnedModel
from testkit import asking
from testkit.asking import HELLO
from testkit.forward import transformers_model
from testkit.models import TOKENS, tiny_model

CONTEXT, ENDS = 512, [2, 40]
PROMPT = [11, 250, 37, 11, 90, 128, 64]
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=ENDS)


@pytest.fixture(scope="module")
def ask(folder):
    server = EngineServer(MachineOptions(device="cpu", threads=1, kv_cache_mb=16))
    try:
        model = PinnedModel(str(folder), server.pin(str(folder)), dtype="float32")
        server.load(model, give_up=lambda: False)
        yield lambda *bodies: asking.ask(server, *bodies)
    finally:
        server.close()


@pytest.fixture(scope="module")
def one(ask):
    return lambda body: ask(body)[0]["choices"][0]


@pytest.fixture(scope="module")
def oracle(folder):
    return transformers_model(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def logits(oracle, tokens):
    return oracle(torch.tensor([tokens])).logits[0].double()


def outputs(*answers):
    return [choice["token_ids"] for answer in answers for choice in answer["choices"]]


def assert_drawn_from(tokens, probabilities):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    rare = (expected < 5) & (probabilities > 0)

    def pooled(values):
        return values[expected >= 5].tolist() + [values[rare].sum().item()] * bool(rare.any())

    assert len(pooled(counts)) > 1
    assert chisquare(pooled(counts), pooled(expected)).pvalue > 1e-3


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 4},
        {"top_p": 0.6},
        {"min_p": 0.15},
        {"temperature": 1.7, "min_p": 0.1, "top_k": 20, "top_p": 0.7},
        {"logit_bias": {"11": 6, "90": 4.5}, "repetition_penalty": 1.5, "temperature": 0.8},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_stated_distribution(ask, oracle, fields):
    row = logits(oracle, PROMPT)[-1:, :TOKENS]
    for token, bias in fields.get("logit_bias", {}).items():
        row[0, int(token)] += bias
    for name, step in [
        ("repetition_penalty", logits_process.RepetitionPenaltyLogitsProcessor),
        ("temperature", logits_process.TemperatureLogitsWarper),
        ("min_p", logits_process.MinPLogitsWarper),
        ("top_k", logits_process.TopKLogitsWarper),
        ("top_p", logits_process.TopPLogitsWarper),
    ]:
        if name in fields:
            row = step(fields[name])(torch.tensor([PROMPT]), row)
    body = GREEDY | {"temperature": 1, "max_tokens": 1, "n": 128} | fields
    assert_drawn_from([tokens[0] for tokens in outputs(*ask(*[body] * 12))], row[0].softmax(0))


def test_each_position_has_a_draw_of_its_own(ask):
    coin = {"logit_bias": {"50": 100, "51": 100}, "temperature": 2, "max_tokens": 40, "n": 8}
    for tokens in outputs(*ask(GREEDY | coin)):
        assert set(tokens) == {50, 51}


def test_mirostat_follows_its_definition(ask, oracle):
    tau, eta = 3.0, 0.3
    body = GREEDY | {"temperature": 1, "mirostat_mode": 2, "mirostat_tau": tau, "mirostat_eta": eta}

    def truncated(row, mu):
        p = row[:TOKENS].softmax(0)
        p[(-p.log2() > mu) & (p < p.max())] = 0
        return p / p.sum()

    firsts = [tokens[0] for tokens in outputs(*ask(*[body | {"max_tokens": 1, "n": 128}] * 8))]
    assert_drawn_from(firsts, truncated(logits(oracle, PROMPT)[-1], 2 * tau))

    for tokens in outputs(*ask(body | {"max_tokens": 100, "n": 4})):
        mu, surprises = 2 * tau, []
        rows = logits(oracle, PROMPT + tokens)[len(PROMPT) - 1 : -1]
        for row, token in zip(rows, tokens, strict=True):
            p = truncated(row, mu)[token]
            assert p > 0
            surprises.append(-math.log2(p))
            mu -= eta * (surprises[-1] - tau)
        assert sum(surprises) / len(surprises) == pytest.approx(tau, abs=0.15)


def test_the_repetition_penalty_is_transformers(one, oracle):
    expected = oracle.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=40,
        do_sample=False,
        repetition_penalty=1.6,
        suppress_tokens=list(range(TOKENS, oracle.config.vocab_size)),
        eos_token_id=TOKENS,
    )[0, len(PROMPT) :].tolist()
    body = GREEDY | {"max_tokens": 40}
    assert (
        one(body | {"repetition_penalty": 1.6})["token_ids"] == expected != one(body)["token_ids"]
    )


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-0.4, 2)])
def test_frequency_and_presence_count_the_output_only(one, oracle, frequency, presence):
    few = [*PROMPT, 50, 51]  # so that tokens must repeat
    body = GREEDY | {"max_tokens": 40, "logit_bias": dict.fromkeys(map(str, few), 20)}
    tokens = one(body | {"frequency_penalty": frequency, "presence_penalty": presence})["token_ids"]
    rows = logits(oracle, PROMPT + tokens)[len(PROMPT) - 1 : -1, :TOKENS]
    rows[:, few] += 20
    for step, row in enumerate(rows):
        for token, count in Counter(tokens[:step]).items():
            row[token] -= frequency * count + presence
    assert tokens == rows.argmax(1).tolist() != one(body)["token_ids"]


def test_choices_differ_repeat_and_share_their_prompt(ask):
    prompt = list(range(100, 200))
    body = GREEDY | {"prompt": prompt, "temperature": 1, "n": 4, "seed": 5}
    first, again, alone, other = ask(body, body, body | {"n": 1}, body | {"seed": 6})
    assert outputs(first) == outputs(again)
    assert outputs(first)[:1] == outputs(alone)
    assert len(set(map(tuple, outputs(first, other)))) == 8
    assert (first["usage"]["prompt_tokens"], first["usage"]["completion_tokens"]) == (100, 64)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 50


def test_a_list_of_prompts_answers_each_as_if_alone(ask):
    body = GREEDY | {"temperature": 1, "seed": 1, "n": 2}
    both, *singles = ask(*(body | {"prompt": p} for p in (["the", "in"], "the", "in")))
    assert outputs(both) == outputs(*singles)
    assert [choice["index"] for choice in both["choices"]] == [0, 1, 2, 3]


@pytest.mark.parametrize("end", ENDS)
def test_every_end_id_stops_once_min_tokens_allows(one, end):
    body = GREEDY | {"ignore_eos": False, "logit_bias": {str(end): 100}}
    choice = one(body)
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([end], "", "stop")
    assert one(body | {"min_tokens": 3})["token_ids"].index(end) == 3
    assert one(body | {"ignore_eos": True, "max_completion_tokens": 5})["token_ids"] == [end] * 5


def test_stop_ids_and_strings_end_an_answer(one, tokenizer):
    tokens = one(GREEDY)["token_ids"]
    stopped = one(GREEDY | {"stop_token_ids": [tokens[5]]})
    assert stopped["token_ids"] == tokens[: tokens.index(tokens[5]) + 1]

    (the,) = tokenizer.encode("the")
    body = GREEDY | {"logit_bias": {str(the): 100}, "stop": "et", "max_tokens": 2}
    choice = one(body)
    assert (choice["text"], choice["finish_reason"]) == ("th", "stop")
    choice = one(body | {"max_tokens": 9, "min_tokens": 3, "include_stop_str_in_output": True})
    assert (choice["text"], choice["token_ids"]) == ("thethethet", [the] * 4)


def test_a_chat_is_scored_on_the_raw_logits(ask, oracle, tokenizer):
    sampling = {"temperature": 0.5, "top_k": 3, "logit_bias": {"50": 3}, "presence_penalty": 1}
    asked = {"logprobs": True, "top_logprobs": 3, "max_tokens": 8, "return_token_ids": True}
    (answer,) = ask(HELLO | sampling | asked | {"ignore_eos": True})
    (choice,) = answer["choices"]
    prompt = tokenizer.apply_chat_template(HELLO["messages"], add_generation_prompt=True).input_ids
    assert answer["prompt_token_ids"] == prompt
    tokens = choice["token_ids"]
    assert choice["message"]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)

    rows = logits(oracle, prompt + tokens).log_softmax(1)[len(prompt) - 1 : -1, :TOKENS]
    for entry, row, token in zip(choice["logprobs"]["content"], rows, tokens, strict=True):
        found = [entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-3)


def test_an_echo_is_scored_alike_cold_and_cached_up_to_the_full_context(one, oracle):
    prompt = [3 + (7 * index * index) % 250 for index in range(CONTEXT)]
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}
    one({"prompt": prompt[:100], "max_tokens": 1})  # cached, but with no scores
    cold, cached = one(body), one(body)
    assert cold == cached
    assert cold["finish_reason"] == "length"
    rows = logits(oracle, prompt).log_softmax(1)[:-1]
    first, *scores = cold["logprobs"]["token_logprobs"]
    assert first is None
    assert scores == pytest.approx(rows[range(CONTEXT - 1), prompt[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in cold["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(rows[:, :TOKENS].amax(1).tolist(), abs=1e-3)

    longer = one(
        body | {"prompt": prompt[:200], "max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    )
    assert longer["logprobs"]["token_logprobs"][1:-3] == scores[:199]


def test_an_answer_may_be_empty_or_end_with_the_context(ask):
    empty, last = ask(HELLO | {"max_tokens": 0}, GREEDY | {"prompt": [5] * (CONTEXT - 1)})
    assert empty["choices"][0]["message"]["content"] == ""
    assert last["usage"]["total_tokens"] == CONTEXT


def test_even_a_random_model_keeps_to_a_format(ask):
    properties = {"a": {"type": "integer", "minimum": 3, "maximum": 7}, "b": {"enum": ["é", None]}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    schema |= {"additionalProperties": False}
    function = {"name": "f", "parameters": schema}
    tools = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    body = HELLO | {"n": 6, "max_tokens": 80, "top_k": 2}
    *structured, regex, choice, empty = ask(
        body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        body | tools | {"tool_choice": "required"},
        body | tools | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        body | {"guided_regex": "[a-c]{3}-[0-9]", "ignore_eos": True},
        body | {"guided_choice": ["yes", "no"], "min_tokens": 9},
        body | {"guided_choice": [""]},
    )
    for answer, finish_reason in zip(structured, ["stop", "tool_calls", "tool_calls"], strict=True):
        for each in answer["choices"]:
            message = each["message"]
            value = json.loads(
                message["content"] or message["tool_calls"][0]["function"]["arguments"]
            )
            assert value in [{"a": a, "b": b} for a in range(3, 8) for b in ("é", None)]
            assert each["finish_reason"] == finish_reason
    for answer, pattern in (regex, "[a-c]{3}-[0-9]"), (choice, "yes|no"), (empty, ""):
        for each in answer["choices"]:
            assert re.fullmatch(pattern, each["message"]["content"])
            assert each["finish_reason"] == "stop"


def test_a_failure_leaves_its_neighbours_alone(ask, one):
    unknown_token = HELLO | {"guided_grammar": "start: <|no_such_token|>"}  # only the engine knows
    before, *failures, after = ask(GREEDY, unknown_token, {"prompt": [999]}, GREEDY)
    assert [failure.code for failure in failures] == ["invalid_request"] * 2
    assert [failure.param for failure in failures] == ["guided_grammar", "prompt"]
    assert outputs(before) == outputs(after) == [one(GREEDY)["token_ids"]]


@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize("body", [{"prompt": PROMPT}, HELLO], ids=["completion", "chat"])
def test_prompt_logprobs_are_transformers_in_vllms_shape(ask, oracle, body, width):
    extra = {"prompt_logprobs": width, "max_tokens": 1, "n": 2, "return_token_ids": True}
    (answer,) = ask(body | extra)
    holder = answer if body is HELLO else answer["choices"][1]
    tokens, (first, *rows) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert first is None
    expected = logits(oracle, tokens[:-1]).log_softmax(1)
    for token, row, scores in zip(tokens[1:], rows, expected, strict=True):
        ranks = {id_: at + 1 for at, id_ in enumerate(scores[:TOKENS].topk(width).indices.tolist())}
        ranks = {token: 1 + (scores[:TOKENS] > scores[token]).sum().item()} | ranks
        assert [(int(id_), entry["rank"]) for id_, entry in row.items()] == list(ranks.items())
        for id_, entry in row.items():
            assert entry["logprob"] == pytest.approx(scores[int(id_)].item(), abs=1e-4)


@pytest.mark.parametrize(("echoed", "width"), [(1, 4), (4, 1)])
def test_an_echo_and_prompt_logprobs_each_keep_their_own_alternatives(one, echoed, width):
    body = GREEDY | {"max_tokens": 2}
    echo, scored = {"echo": True, "logprobs": echoed}, {"prompt_logprobs": width}
    both = one(body | echo | scored)
    assert both["logprobs"] == one(body | echo)["logprobs"]
    assert both["prompt_logprobs"] == one(body | scored)["prompt_logprobs"]
    labels = [next(iter(row.values()))["decoded_token"] for row in both["prompt_logprobs"][1:]]
    assert labels == both["logprobs"]["tokens"][1 : len(PROMPT)]


def test_prompt_logprobs_are_the_same_from_the_cache_and_beside_an_echo(ask):
    shared = [7 + 3 * at for at in range(70)]
    echo = {"prompt": shared, "max_tokens": 0, "echo": True, "logprobs": 1}
    first, second = ({"prompt": [*shared, end], "prompt_logprobs": 1} for end in (8, 9))
    ask(echo)  # its scores are cached, but have no ranks
    _, cold = ask(echo | {"prompt": shared[::-1]}, first)
    (warm,) = ask(second)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    cold, warm = (answer["choices"][0]["prompt_logprobs"] for answer in (cold, warm))
    assert (len(warm), warm[:-1]) == (71, cold[:-1])


def test_prompt_logprobs_count_towards_the_limit(ask):
    (failure,) = ask({"prompt": [[5] * 400] * 2, "n": 128, "prompt_logprobs": 20, "max_tokens": 0})
    assert (failure.param, "2,000,000" in failure.message) == ("prompt_logprobs", True)
