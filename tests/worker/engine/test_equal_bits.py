"""An answer depends on its request alone."""

from functools import partial

import pytest
import torch

from batchmill.worker.engine.kv_cache.snapshots import WORTH_SHARING
from batchmill.worker.engine.model_runner.cache_size import cache_sizes
from testkit.forward import prompt_logprobs, transformers_model
from testkit.generations import assert_nothing_held, bits, greedy, tokens, varied_generations
from testkit.models import FAMILIES, tiny_model

MODELS = {
    "dense": ("llama", {}),
    "window": ("mistral", {"sliding_window": 40}),
    "experts": ("qwen2_moe", {}),
    "delta rule": ("qwen3_5", {}),
}
KERNELS = {
    "c-float32": {"backend": "cpu", "dtype": "float32"},
    "c-default": {"backend": "cpu"},
    "c-int8": {"backend": "cpu", "quantize": "int8"},
}


def model_in(folder, name, **changes):
    family, settings = MODELS[name]
    return tiny_model(folder, family, **settings, **changes)


def limit_pool(monkeypatch, blocks):
    """A megabyte, the least that the option allows, holds too many of a tiny model's tokens.

    With no growth foreseen, sequences outgrow the pool and are pre-empted.
    """

    def limited(*arguments):
        sizes = cache_sizes(*arguments)
        return sizes._replace(blocks=blocks, window_blocks=min(blocks, sizes.window_blocks))

    monkeypatch.setattr("batchmill.worker.engine.rank_startup.cache_sizes", limited)
    monkeypatch.setattr("batchmill.worker.engine.scheduling.scheduler.peak_growth", lambda *_: 0)


def unchecked(backend):
    """The start-up check would take most of the interpreter's time."""
    backend.fallbacks = backend.failures = []
    return backend


def alone(engine, generations):
    """One at a time, and with nothing cached."""
    outcomes = []
    for generation in generations:
        outcomes += engine.generate([generation])
        assert outcomes[-1].cached_tokens == 0
        engine.scheduler.cache.prefixes.clear()
    return bits(outcomes)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("model", MODELS)
def test_bits_are_equal_however_a_request_is_run(start, tmp_path, monkeypatch, model, kernels):
    start = partial(start, model_in(tmp_path, model, torch_dtype="bfloat16"), **KERNELS[kernels])
    generations = varied_generations()
    expected = alone(start(), generations)
    assert {reason for _, reason, _, _ in expected} == {"stop", "length"}

    engine = start(kv_cache_mb=16)  # so that no snapshot is evicted
    assert bits(engine.generate(generations)) == expected, "batched"
    cached = engine.generate(generations)
    assert bits(cached) == expected, "cached"
    if engine.scheduler.cache.slots:  # the last run found where the first had left no snapshot
        cached = engine.generate(generations)
        assert bits(cached) == expected, "from snapshots"
    again = [len(g.prompt) - o.cached_tokens for g, o in zip(generations, cached, strict=True)]
    assert max(again) == (WORTH_SHARING if engine.scheduler.cache.slots else 1)
    assert bits(start().generate(generations[::-1]))[::-1] == expected, "reordered"
    assert bits(start(max_batch_tokens=7).generate(generations)) == expected, "chunked"
    assert bits(start(threads=3).generate(generations)) == expected, "on three threads, not one"

    long_answers = [greedy(tokens(20, seed), 130) for seed in range(4)]
    expected += alone(start(), long_answers)
    limit_pool(monkeypatch, 11)
    engine = start()
    assert bits(engine.generate(generations + long_answers)) == expected, "pre-empted"
    assert engine.scheduler.preemptions
    assert_nothing_held(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_repeats_its_bits(start, tmp_path, monkeypatch, family):
    start = partial(start, tiny_model(tmp_path, family), quantize="int8")
    generations = [*varied_generations(8), *(greedy(tokens(30, seed), 40) for seed in range(4))]
    engine = start()
    expected = alone(engine, generations)
    assert bits(engine.generate(generations)) == expected, "batched"
    cached = engine.generate(generations)
    assert bits(cached) == expected and any(outcome.cached_tokens for outcome in cached), "cached"

    monkeypatch.setattr("batchmill.worker.engine.rank_startup.CheckedBackend", unchecked)
    limit_pool(monkeypatch, 7)
    engine = start(max_batch_tokens=23, threads=2, graphs=True, overlap=True)
    assert bits(engine.generate(generations)) == expected, "chunked and pre-empted"
    assert engine.scheduler.preemptions
    assert_nothing_held(engine)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
@pytest.mark.parametrize("model", MODELS)
def test_graphs_and_overlap_give_the_plain_bits(start, tmp_path, monkeypatch, model, overlap):
    start = partial(start, model_in(tmp_path, model), quantize="int8")
    generations = varied_generations(output_tokens=120)
    expected = bits(start().generate(generations))
    for budget in (None, 50):
        engine = start(
            graphs=budget is not None or not overlap, overlap=overlap, max_batch_tokens=budget
        )
        assert bits(engine.generate(generations)) == expected
    limit_pool(monkeypatch, 16)
    engine = start(graphs=True, overlap=overlap)
    assert bits(engine.generate(generations)) == expected
    assert engine.scheduler.preemptions
    assert_nothing_held(engine)


@pytest.mark.parametrize("model", MODELS)
def test_the_reference_repeats_its_bits(start, tmp_path, monkeypatch, model):
    start = partial(start, model_in(tmp_path, model), backend="reference")
    generations = varied_generations(output_tokens=6)
    expected = alone(start(), generations)
    assert bits(start().generate(generations)) == expected
    limit_pool(monkeypatch, 8)
    engine = start(max_batch_tokens=29, graphs=True, overlap=True)
    assert bits(engine.generate(generations[::-1]))[::-1] == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="beside a GPU, Triton does not interpret")
def test_triton_repeats_its_bits_in_padded_and_overlapped_steps(start, tmp_path, monkeypatch):
    folder = tiny_model(tmp_path, "mixtral", num_hidden_layers=1)
    start = partial(start, folder, backend="triton", dtype="float16")
    monkeypatch.setattr("batchmill.worker.engine.rank_startup.CheckedBackend", unchecked)
    stem = tokens(67, seed=0)  # a tile of keys, which the two read together
    generations = [greedy([*stem, 5], 3), greedy([*stem, 6, 7], 2)]
    expected = alone(start(), generations)
    engine = start(max_batch_tokens=32, graphs=True, overlap=True)
    assert bits(engine.generate(generations)) == expected


@pytest.mark.parametrize("model", MODELS)
def test_greedy_answers_and_scores_are_those_of_transformers(start, tmp_path, model):
    folder = model_in(tmp_path, model)
    stem = tokens(70, seed=0)
    prompts = [stem + tokens(65, seed=1), stem + tokens(3, seed=2), tokens(5, seed=3)]
    outcomes = start(folder, max_batch_tokens=48).generate(
        [greedy(prompt, 20, prompt_logprobs=0) for prompt in prompts]
    )
    oracle = transformers_model(folder)
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        whole = prompt + outcome.tokens
        with torch.no_grad():
            logits = oracle(torch.tensor([whole])).logits[0]
        assert outcome.tokens == logits[len(prompt) - 1 : -1, :266].argmax(1).tolist()
        scores = torch.tensor([s.logprob for s in [*outcome.prompt_logprobs, *outcome.logprobs]])
        torch.testing.assert_close(scores, prompt_logprobs(logits, whole), atol=1e-4, rtol=0)
