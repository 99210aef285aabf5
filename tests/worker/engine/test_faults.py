"""Failures that other engines have had in public, and their kin, within one process."""

import logging
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from llguidance import LLMatcher

from batchmill.kernels.reference import ReferenceBackend
from batchmill.kernels.select import make_backend
from batchmill.worker.engine.request import EngineRequest, Mirostat, SamplingParams
from batchmill.worker.engine.sampling.grammar import Constraint
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.errors import ModelUnavailable
from testkit import sabotage
from testkit.generations import assert_nothing_held, bits, greedy, tokens, varied_generations
from testkit.models import TOKENS, tiny_model
from testkit.quantizers import FORMATS, quantize_model
from testkit.sabotage import FATAL_POSITION, before_attention

LONG = tokens(FATAL_POSITION + 40, seed=0)
loops = pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])


def logprobs(outcomes):
    return torch.tensor([score.logprob for outcome in outcomes for score in outcome.logprobs])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [sabotage.masked_zero_points, sabotage.half_the_columns])
def test_a_wrong_kernel_is_replaced_loudly(start, llama, tmp_path, caplog, fault, dtype):
    folder, _ = quantize_model(llama, tmp_path, *FORMATS["gptq-8"])
    factory = sabotage.overriding(linear=fault)
    engine, environment = start_engine(
        folder, MachineOptions("cpu", threads=1), None, dtype, factory
    )

    quantized = [kernel for kernel in environment.fallbacks if "int8" in kernel]
    assert len(quantized) == 4  # QKV, output, gate and up, down
    assert len(environment.fallbacks) == 4 + (fault is sabotage.half_the_columns)  # the head
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert all(any(f"'{k}' FAILED" in w for w in warnings) for k in environment.fallbacks)

    work = [greedy(tokens(2, seed=1), 4)]
    got, right = (
        engine.generate(work),
        start(folder, dtype=dtype, backend="reference").generate(work),
    )
    assert got[0].tokens == right[0].tokens
    torch.testing.assert_close(logprobs(got), logprobs(right), atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["auto", "triton"])
@pytest.mark.parametrize("capability", [(7, 0), (7, 5)])
def test_an_old_gpu_gets_the_reference_and_a_warning(monkeypatch, caplog, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    backend = make_backend(name, torch.device("cuda", 0), torch.float16)
    assert isinstance(backend, ReferenceBackend)
    assert "compute capability {}.{}".format(*capability) in caplog.text


@loops
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"dtype": "float16"}),
        ("mixtral", {"quantize": "int8", "graphs": True}),
        ("qwen3", {"quantize": "int4"}),
        ("qwen3_5", {}),
        ("gpt_oss", {}),
    ],
)
def test_a_row_that_is_not_finite_fails_alone(start, tmp_path, family, options, value, overlap):
    def spoil(qkv, batch):
        qkv[batch.positions == FATAL_POSITION] = value

    folder = tiny_model(tmp_path, family)
    innocent = [*varied_generations(output_tokens=12), greedy(LONG[: FATAL_POSITION - 9])]
    doomed = [
        greedy(LONG),
        EngineRequest(LONG, 0, prompt_logprobs=0),
        EngineRequest(LONG[: FATAL_POSITION - 3], 9, SamplingParams(seed=5)),  # in mid-answer
    ]
    expected = bits(start(folder, **options).generate(innocent))
    options = options | {"overlap": overlap, "max_batch_tokens": 64, "kv_cache_mb": 1}
    engine = start(folder, factory=before_attention(spoil), **options)

    outcomes = engine.generate(doomed + innocent)
    assert [outcome.code for outcome in outcomes[:3]] == ["non_finite_logits"] * 3
    assert bits(outcomes[3:]) == expected
    assert_nothing_held(engine)
    evicting = [greedy(tokens(250, seed), 2) for seed in range(100, 117)]  # reuses every block
    assert bits(engine.generate(evicting)) == bits(start(folder, **options).generate(evicting))


@loops
def test_a_passing_nan_in_a_shared_prefix_costs_no_request(start, overlap):
    armed = []

    def spoil_once(qkv, batch):
        if armed and 40 in batch.positions:
            qkv[batch.positions == 40] = math.nan
            armed.clear()

    generations = varied_generations(output_tokens=6)
    expected = bits(start().generate(generations))
    engine = start(factory=before_attention(spoil_once), max_batch_tokens=70, overlap=overlap)
    armed.append(True)
    assert bits(engine.generate(generations)) == expected
    assert not armed
    assert bits(engine.generate(generations)) == expected
    assert_nothing_held(engine)


def test_zero_tokens_is_a_result(start):
    (outcome,) = start().generate([greedy([5, 6], max_tokens=0)])
    assert (outcome.tokens, outcome.finish_reason, outcome.logprobs) == ([], "length", [])


@loops
def test_cancelling_is_harmless_at_any_moment_and_twice(start, overlap):
    stem = tokens(45, seed=0)
    victim, bystander = greedy([*stem, 9], 3), greedy(stem + tokens(6, seed=1), 6)
    expected = bits(start().generate([bystander]))
    for moment in range(20):
        engine = start(max_batch_tokens=16, overlap=overlap)
        engine.add(0, victim)
        engine.add(1, bystander)
        clock = iter(range(moment, -1000, -1))

        def maybe_cancel(engine=engine, clock=clock):
            if next(clock) in (0, -1):
                engine.cancel(0)

        while engine.busy:
            maybe_cancel()
            chunks = engine.plan()
            maybe_cancel()
            engine.run(chunks)
        outcomes = dict(engine.take_outcomes())
        assert bits([outcomes[1]]) == expected
        assert 0 not in outcomes or moment > 8
        assert_nothing_held(engine)
    assert 0 in outcomes  # the last moments were after its end


def test_mirostat_on_quip_never_samples_beyond_the_tokenizer(start, tmp_path):
    source = tiny_model(tmp_path / "source", vocab_size=4 * TOKENS)
    engine = start(quantize_model(source, tmp_path, *FORMATS["quip"])[0])
    mirostat = SamplingParams(mirostat=Mirostat(tau=6.5, eta=0.2))
    samplings = [replace(mirostat, seed=seed) for seed in range(8)]
    samplings += [SamplingParams(temperature=t, logit_bias={TOKENS + 1: 100}) for t in (0, 50)]
    outcomes = engine.generate([EngineRequest([5], 50, s, logprobs=20) for s in samplings])
    sampled = [token for outcome in outcomes for token in outcome.tokens]
    listed = [id for outcome in outcomes for score in outcome.logprobs for id in score.top_ids]
    assert len(sampled) == 500 and len(set(sampled)) > 50
    assert max(sampled + listed) < TOKENS


@loops
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])  # whose state is written before attention
def test_a_shortage_of_memory_shrinks_the_step(start, tmp_path, caplog, family, overlap):
    start = partial(start, tiny_model(tmp_path, family))
    most_rows = [math.inf]

    def allocate(qkv, batch):
        if len(qkv) > most_rows[0] or FATAL_POSITION in batch.positions:
            sabotage.FATAL_FAULTS["shortage"]()

    generations = varied_generations(output_tokens=6)
    expected = bits(start().generate(generations))
    engine = start(factory=before_attention(allocate), overlap=overlap)
    most_rows[0] = 20
    culprit, *others = engine.generate([greedy(LONG), *generations])
    assert culprit.code == "out_of_memory" and bits(others) == expected
    assert "Out of memory on a step" in caplog.text
    assert_nothing_held(engine)

    most_rows[0] = math.inf
    engine.scheduler.step_limit = 1
    engine.generate([greedy([5], 400)] * 2)
    assert engine.scheduler.step_limit >= 2  # it grows back


def test_other_errors_are_not_taken_for_a_shortage(start):
    def fail(qkv, batch):
        if FATAL_POSITION in batch.positions:
            raise RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        start(factory=before_attention(fail)).generate([greedy(LONG)])


def test_a_pool_that_cannot_be_had_is_refused(start):
    with pytest.raises(ModelUnavailable, match="--kv-cache-mb"):
        start(kv_cache_mb=1 << 30)


@loops
def test_a_grammar_that_breaks_in_mid_step_fails_alone(start, monkeypatch, overlap):
    def derail(self, token):
        self._matcher.consume_token(0)  # no letter: the matcher fails, and says so only if asked

    constrained = greedy([5], grammar=LLMatcher.grammar_from_regex("[a-z]{5}"))
    work = [constrained, greedy([6])]
    expected = bits(start().generate(work))
    engine = start(overlap=overlap)
    assert bits(engine.generate(work)) == expected
    monkeypatch.setattr(Constraint, "advance", derail)
    monkeypatch.setattr(Constraint, "finished", False)
    failure, other = engine.generate(work)
    assert failure.param == "response_format" and bits([other]) == expected[1:]


@pytest.mark.parametrize(
    ("generation", "code"),
    [
        (greedy([]), "invalid_request"),
        (greedy([-1]), "invalid_request"),
        (greedy([288]), "invalid_request"),
        (EngineRequest([5], 1, SamplingParams(logit_bias={288: 1})), "invalid_request"),
        (greedy([5], min_tokens=2, stop_token_ids=frozenset(range(TOKENS))), "invalid_request"),
        (greedy([5] * 500, 14), "context_length_exceeded"),
    ],
)
def test_what_would_upset_a_kernel_is_refused(start, generation, code):
    engine = start()
    failure, neighbour = engine.generate([generation, greedy([5] * 500, 13)])
    assert failure.code == code and len(neighbour.tokens) == 13
    assert_nothing_held(engine)


def test_an_impossible_split_is_refused_before_a_rank_starts(llama):
    with pytest.raises(ModelUnavailable, match="one of: 1, 2, 4"):
        start_engine(
            llama, MachineOptions("cpu", tensor_parallel=3), follower_command=["/nonexistent"]
        )
