"""Labels through the frontend and the engine, against transformers."""

import csv
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from batchmill.worker import sources
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.model_runner.cache_size import cache_sizes
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.sampling.sampler import Sampler
from testkit.asking import Puppet, as_openai
from testkit.forward import transformers_model
from testkit.generations import assert_nothing_held, greedy, tokens
from testkit.models import tiny_model
from testkit.needs import ROOT, SMALL_MODEL
from testkit.vocabularies import with_sentencepiece

# Of one length, so that none swamps the others; two start alike, and two go on from others.
LABELS = ["then", "no", "the", "nu", "a", "thin", "n"]
TEXTS = [f"{number}: the soup was cold, but the bread was good" * number for number in (1, 2, 3)]


def chat(text, labels=LABELS):
    return {"messages": [{"role": "user", "content": text}], "labels": labels}


def answers(engine, folder, bodies):
    puppet = Puppet(folder)
    lines = [puppet.prepare(body) for body in bodies]
    outcomes = iter(engine.generate([each for line in lines for each in line.engine_requests]))
    parts = [[next(outcomes) for _ in line.engine_requests] for line in lines]
    return [as_openai(puppet.frontend.render(*pair)) for pair in zip(lines, parts, strict=True)]


@torch.no_grad()
def shares_in_transformers(model, texts, ends):
    """Each text is scored whole, so nothing here knows where its prompt ends."""
    scores = []
    for ids in texts:
        logprobs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        steps = logprobs[:-1].gather(1, torch.tensor(ids[1:])[:, None])
        scores.append(steps.sum() + logprobs[-1, ends].logsumexp(0))
    return torch.stack(scores).softmax(0).tolist()


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_probabilities_are_those_of_transformers(start, tmp_path, kind):
    folder = tiny_model(tmp_path)
    if kind == "sentencepiece":
        with_sentencepiece(folder)
    model, tokenizer = transformers_model(folder), AutoTokenizer.from_pretrained(folder)
    messages = chat(TEXTS[0])["messages"]
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    plain = [2, tokenizer.encode("1\n")[-1]]
    cases = [
        ({"messages": messages}, rendered + " " * (kind == "sentencepiece"), [2]),
        ({"prompt": "It is:"}, "It is: ", plain),
        ({"prompt": "It is: "}, "It is: ", plain),
        ({"prompt": "It is:\n"}, "It is:\n", plain),
        ({"prompt": 'It is "', "stop": '"'}, 'It is "', [*plain, tokenizer.encode('1"')[-1]]),
    ]
    found = answers(start(folder), folder, [body | {"labels": LABELS} for body, _, _ in cases])
    for (body, text, ends), answer in zip(cases, found, strict=True):
        texts = [tokenizer.encode(text + it, add_special_tokens="prompt" in body) for it in LABELS]
        expected = shares_in_transformers(model, texts, ends)
        (choice,) = answer["choices"]
        assert list(choice["label_probabilities"]) == LABELS
        assert list(choice["label_probabilities"].values()) == pytest.approx(expected, 1e-3, 0)
        label = choice["text"] if "prompt" in body else choice["message"]["content"]
        assert label == LABELS[expected.index(max(expected))]


@pytest.mark.slow
def test_a_trained_model_labels_the_example_as_in_transformers(start):
    folder = sources.fetch(SMALL_MODEL, sources.pin(SMALL_MODEL))
    model, tokenizer = transformers_model(folder), AutoTokenizer.from_pretrained(folder)
    labels = ["Positive", "Negative", "Positive, mostly", "Not sure"]
    with (ROOT / "examples/reviews.csv").open() as file:
        bodies = [chat(f"Review: {row['text']} Sentiment:", labels) for row in csv.DictReader(file)]
    found, gaps = answers(start(folder, dtype="float32", kv_cache_mb=256), folder, bodies), []
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    for body, answer in zip(bodies, found, strict=True):
        texts = [tokenizer.encode(render(body["messages"]) + label) for label in labels]
        expected = shares_in_transformers(model, texts, [tokenizer.eos_token_id])
        shares = answer["choices"][0]["label_probabilities"].values()
        gaps += [abs(ours - theirs) for ours, theirs in zip(shares, expected, strict=True)]
    print(f"The largest difference is {max(gaps):.1e}.")
    assert max(gaps) < 1e-4


MODELS = {
    "dense": ("llama", {}),
    "window": ("mistral", {"sliding_window": 40}),
    "delta rule": ("qwen3_5", {}),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_is_computed_once_and_gets_one_row_of_logits(start, tmp_path, monkeypatch, model):
    folder = tiny_model(tmp_path, MODELS[model][0], **MODELS[model][1])
    engine, computed, scored = start(folder, kv_cache_mb=16), [], []
    forward, score = Executor.forward, Sampler.score_several

    def count_tokens(self, chunks, unread):
        computed.append((chunks.ends - chunks.starts).sum())
        return forward(self, chunks, unread)

    def count_rows(self, hidden, targets):
        scored.append(len(hidden))
        return score(self, hidden, targets)

    monkeypatch.setattr(Executor, "forward", count_tokens)
    monkeypatch.setattr(Sampler, "score_several", count_rows)
    monkeypatch.delattr(Sampler, "score")
    labels = ["A", "BC", "BCD", "EFG", "H"]  # eight distinct starts, of a token a letter
    found = answers(engine, folder, [chat(text, labels) for text in TEXTS])
    usages = [answer["usage"] for answer in found]
    uncached = [it["prompt_tokens"] - it["prompt_tokens_details"]["cached_tokens"] for it in usages]
    assert min(uncached) > 40
    assert sum(computed) == sum(uncached) + 8 * len(TEXTS)
    assert sum(scored) == (1 + 8) * len(TEXTS)


@pytest.mark.parametrize("model", MODELS)
def test_probabilities_are_the_same_bits_however_they_run(start, tmp_path, monkeypatch, model):
    folder = tiny_model(tmp_path, MODELS[model][0], **MODELS[model][1])
    start, puppet = partial(start, folder, quantize="int8"), Puppet(folder)
    labels = [*LABELS, "a label that is longer than a whole block of tokens"]
    requests = [r for text in TEXTS for r in puppet.prepare(chat(text, labels)).engine_requests]
    requests += [replace(requests[0], max_tokens=60, prompt_logprobs=1)]
    others = [greedy(tokens(20, seed), 90) for seed in range(3)]

    def scores(engine, requests):
        return [outcome.candidate_logprobs for outcome in engine.generate(requests)]

    engine, expected = start(), []
    for request in requests:
        expected += scores(engine, [request])
        engine.scheduler.cache.prefixes.clear()
    assert scores(engine, requests) == expected, "batched"
    assert scores(engine, requests[::-1])[::-1] == expected, "cached and reordered"

    def limited(*arguments):
        sizes = cache_sizes(*arguments)
        return sizes._replace(blocks=9, window_blocks=min(9, sizes.window_blocks))

    monkeypatch.setattr("batchmill.worker.engine.rank_startup.cache_sizes", limited)
    monkeypatch.setattr("batchmill.worker.engine.scheduling.scheduler.peak_growth", lambda *_: 0)
    engine = start(max_batch_tokens=23, graphs=True, overlap=True)
    assert scores(engine, requests + others)[: len(requests)] == expected, "chunked and pre-empted"
    assert engine.scheduler.preemptions
    assert_nothing_held(engine)


def test_candidates_that_do_not_fit_or_are_not_finite_fail_alone(start, monkeypatch):
    engine, good = start(), EngineRequest([5, 6], 0, candidates=((7, 8),))
    wrong = [replace(good, candidates=it) for it in (((288,),), ((),), ((7,), (7,), (7,)))]
    *failures, answer = engine.generate([*wrong, good])
    assert [failure.code for failure in failures] == ["invalid_request"] * 3
    assert len(answer.candidate_logprobs) == 2
    monkeypatch.setattr(Sampler, "score_several", lambda *_: torch.tensor([0, torch.nan]))
    assert engine.generate([good])[0].code == "non_finite_logits"
    assert_nothing_held(engine)
