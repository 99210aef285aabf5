"""`batchmill estimate`. Its accuracy is judged on a made-up clock, which only the model's steps
advance, against the real engine running every line. tests/benchmarks has the real clock."""

import json
import os
import random
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.estimation.estimate import Measurement, combine
from batchmill.jobs.records import Line
from batchmill.jobs.state import shard_files
from batchmill.jobs.store import open_store
from batchmill.jobs.submit.intake import stage
from batchmill.jobs.submit.objects import inline_file
from batchmill.worker.engine.encoder_engine import EncoderEngine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.estimation import answers, lines, measure, simulation, timing
from batchmill.worker.estimation.sample import take_sample
from testkit.models import tiny_model, write_tokenizer
from testkit.pooling import tiny_embedder, tiny_encoder

BATCH = 16
FIXED = {"temperature": 0, "ignore_eos": True}

slow = partial(pytest.param, marks=pytest.mark.slow)


class Clock:
    """Its costs have another form than the estimate's own measure of work."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        forward, run = Executor.forward, EncoderEngine.run

        def timed_forward(executor, chunks, unread):
            if type(executor) is Executor:
                tokens = chunks.ends - chunks.starts
                attention = (tokens * chunks.ends).sum() / 2000 + chunks.ends.sum() / 500
                self.now += (max(10, tokens.sum()) + len(chunks) / 2 + attention) / 1000
            return forward(executor, chunks, unread)

        def timed_run(engine, step):
            self.now += (
                sum(len(it.prompt) + len(it.prompt) ** 2 / 200 for it in step.values()) / 1e3
            )
            return run(engine, step)

        monkeypatch.setattr(Executor, "forward", timed_forward)
        monkeypatch.setattr(EncoderEngine, "run", timed_run)
        for module in (answers, lines, measure, simulation, timing):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_encoder(folder / "encoder")
    write_tokenizer(folder / "encoder")
    return {
        "llama": tiny_model(folder / "llama", max_position_embeddings=2048),
        "hybrid": tiny_model(folder / "hybrid", "qwen3_5"),
        "windows": tiny_model(folder / "windows", "gemma3"),
        "embedder": tiny_embedder(folder / "embedder"),
        "encoder": folder / "encoder",
    }


def text(rng, low, high):
    return "".join(rng.choices("abcdefgh ", k=rng.randint(low, high)))


def fixed_lengths(rng, _):
    return {"prompt": text(rng, 10, 40), "max_tokens": rng.randint(4, 24), **FIXED}


def own_lengths(rng, _):
    return {"prompt": text(rng, 5, 15), "max_tokens": 400, "stop_token_ids": list(range(100, 120))}


def with_much_sampling(rng, number):
    edits = {"presence_penalty": 0.5, "logit_bias": {"60": 4}, "stop": ["zz"], "min_tokens": 2}
    return own_lengths(rng, number) | edits | {"n": 2, "logprobs": 2, "prompt_logprobs": 1}


def long_answers(rng, _):
    return {"prompt": text(rng, 5, 15), "max_tokens": rng.randint(150, 250), **FIXED}


def one_format(rng, _):
    return {"prompt": text(rng, 5, 15), "guided_regex": "[a-z]{12}[0-9]{0,9}", "max_tokens": 300}


def labels_after_documents(rng, number):
    document = text(random.Random(number % 4), 1500, 1500)
    return {"prompt": document + text(rng, 8, 16), "labels": ["yes", "no"]}


def scores_after_one_prefix(rng, _):
    prompt = "Some examples. " * 25 + text(rng, 8, 16)
    return {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}


def longer_towards_the_end(rng, number):
    return {"prompt": text(rng, 5, 10 + number // 4), "max_tokens": 1, **FIXED}


def embeddings(rng, _):
    return {"url": "/v1/embeddings", "input": rng.choices(range(50), k=rng.randint(3, 50))}


def measured(tmp_path, model, requests, **machine):
    store, options = open_store(str(tmp_path / "store")), JobOptions(model=str(model))
    job = stage(store, "job", [inline_file(requests)], options, {})
    machine = MachineOptions("cpu", threads=1, max_sequences=BATCH, max_batch_tokens=128, **machine)
    measurer = measure.Measurer(store, job, 0, machine)
    found = Measurement(model="tiny", lines=job.total - job.settled.lines)
    measurer.measure(found)
    shards = (shard_files.read_shard(store, job, shard) for shard in range(len(job.shards)))
    return found, measurer, job, [line for shard in shards for line in shard]


def run_all(measurer, job, job_lines):
    """As a worker feeds its engine. Returns the number of output tokens."""
    engine, waiting = measurer._engine, []
    if measurer._caches:
        engine = engine.with_executor(engine.executor, CacheManager(measurer._caches[0].sizes))
    for line in job_lines:
        request = parse_request(line.url, line.body)
        waiting += measurer._frontend.prepare(request, line.seed(0), job.date).engine_requests
    added = ended = tokens = 0
    while ended < len(waiting):
        while added < min(len(waiting), ended + 2 * BATCH):
            engine.add(added, waiting[added])
            added += 1
        engine.run(engine.plan())
        for _, outcome in engine.take_outcomes():
            ended, tokens = ended + 1, tokens + len(outcome.tokens)
    return tokens


@pytest.mark.parametrize(
    ("model", "make", "count", "machine"),
    [
        slow("llama", fixed_lengths, 600, {}),
        ("llama", own_lengths, 400, {}),
        slow("llama", long_answers, 300, {"kv_cache_mb": 1}),
        slow("llama", one_format, 400, {}),
        ("llama", labels_after_documents, 600, {}),
        slow("llama", labels_after_documents, 1000, {}),
        slow("llama", scores_after_one_prefix, 1000, {}),
        slow("llama", longer_towards_the_end, 1000, {}),
        slow("hybrid", fixed_lengths, 300, {}),
        slow("windows", with_much_sampling, 300, {"overlap": True}),
        slow("embedder", embeddings, 2500, {}),
        ("encoder", embeddings, 2500, {}),
    ],
)
def test_it_comes_near_in_a_fraction_of_the_time(
    tmp_path, monkeypatch, models, model, make, count, machine
):
    clock, rng = Clock(monkeypatch), random.Random(0)
    requests = [make(rng, number) for number in range(count)]
    found, *job = measured(tmp_path, models[model], requests, **machine)
    spent = clock.now
    tokens = run_all(*job)
    seconds = clock.now - spent
    assert found.sampled_lines < count
    assert found.fixed_seconds + found.work_seconds == pytest.approx(seconds, rel=0.2)
    assert found.completion_tokens == pytest.approx(tokens, rel=0.25)
    assert spent < seconds / 4


def test_duplicates_and_failing_lines_cost_no_time(tmp_path, monkeypatch, models):
    Clock(monkeypatch)
    rng = random.Random(0)
    good = [fixed_lengths(rng, number) for number in range(40)]
    too_long = [{"prompt": text(rng, 3000, 3000), **FIXED} for _ in range(20)]
    alone, *_ = measured(tmp_path / "alone", models["llama"], good)
    found, *_ = measured(tmp_path, models["llama"], good * 9 + too_long)
    assert (found.copied_lines, found.failed_lines) == (320, 20)
    assert found.work_seconds == pytest.approx(alone.work_seconds, rel=0.1)
    assert alone.work_seconds > 0


def test_an_answer_that_runs_away_widens_the_range(tmp_path, monkeypatch, models):
    clock, rng = Clock(monkeypatch), random.Random(0)
    requests = [own_lengths(rng, number) | {"max_tokens": 2000} for number in range(16)]
    requests[0] |= {"logit_bias": {"50": 100}}
    found, *_ = measured(tmp_path, models["llama"], requests)
    assert "1 of 16 sampled answers" in found.warnings[0]
    likely = found.completion_tokens
    assert likely < 2000 < likely * (1 + found.longer)
    assert found.shorter > 0.3
    assert clock.now < 2000 * 0.010


def test_the_sample_of_a_huge_job_is_small_and_even():
    total = 50_000
    job_lines = (Line(number, None, None, "", bytes(100)) for number in range(total))
    tracemalloc.start()
    sample = take_sample(job_lines, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
    assert (sample.total_lines, sample.total_bytes) == (total, 100 * total)
    assert 500 <= len(sample.lines) <= 1000
    assert sum(line.number < total / 2 for line in sample.lines) / len(sample.lines) == (
        pytest.approx(0.5, abs=0.05)
    )


def test_workers_share_the_work_as_far_as_the_shards_go():
    part = Measurement(model="m", lines=9, load_seconds=30, fixed_seconds=6, work_seconds=14_400)
    one, four, five, many = (combine([(part, 16)], 0, 0, n, 2.5) for n in (1, 4, 5, 100))
    assert [it.seconds for it in (one, four, five, many)] == [14_436, 3636, 3636, 936]
    assert four.cost == pytest.approx(4 * 2.5 * 1.01)
    assert four.cost_low < four.cost < four.cost_high
    assert not four.warnings and "Only 16 of the 100 workers" in many.warnings[0]


def estimate(tmp_path, requests, *arguments):
    command = [sys.executable, "-P", "-m", "batchmill.jobs.cli", "estimate", "-", *arguments]
    data, cache = "".join(json.dumps(it) + "\n" for it in requests), tmp_path / "cache"
    env = os.environ | {"BATCHMILL_CACHE": str(cache)}
    result = subprocess.run(command, input=data, env=env, capture_output=True, text=True)
    assert not list(cache.glob("estimate-*"))
    return result


def test_the_command_adds_up_models_and_bad_lines(tmp_path, models):
    requests = [{"model": str(models["llama"]), "prompt": f"Say {n}"} for n in range(40)]
    requests += [{"model": "./missing", "prompt": "a"}, {"prompt": 5}]
    options = "--set", "max_tokens=3", "--set", "ignore_eos=true", "--threads", "1"
    result = estimate(tmp_path, requests, *options, "--workers=2", "--price-per-hour=9", "--json")
    found = json.loads(result.stdout)
    assert 0 < found["seconds_low"] < found["seconds"] < found["seconds_high"]
    assert found["cost"] == pytest.approx(found["seconds"] / 3600 * 18)
    assert (found["lines"], found["failed_lines"], found["completion_tokens"]) == (42, 2, 120)
    assert "There is no model folder './missing'" in found["warnings"][0]


@pytest.mark.slow
def test_the_command_leaves_out_reused_answers(tmp_path, models):
    requests = [{"prompt": f"Say {n}", "max_tokens": 3, **FIXED} for n in range(10)]
    model, out = str(models["llama"]), tmp_path / "out"
    command = [sys.executable, "-P", "-m", "batchmill.jobs.cli", "run", "-", "--out", out]
    data = "\n".join(map(json.dumps, requests[:7]))
    subprocess.run([*command, "--model", model], input=data, text=True, check=True)
    result = estimate(tmp_path, requests, "--model", model, "--reuse", out)
    assert "10: 3 in the sample, 7 would get a copy" in result.stdout


def test_the_command_says_why_no_line_can_run(tmp_path):
    result = estimate(tmp_path, [{"prompt": "a"}])
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("No line can run. Line 1: No model is named")
