"""The benchmark's own arithmetic."""

import math
from types import SimpleNamespace

import pytest

from batchmill.worker.bench import workloads
from batchmill.worker.bench.roofline import Peaks, Roofline
from batchmill.worker.bench.workloads import Workload, standard_workloads, time_workloads
from batchmill.worker.models.config import read_config
from testkit.models import tiny_model
from testkit.quantizers import FORMATS, quantize_model

# The tiny model: two layers of width 64, four heads and two KV heads of 16, an MLP of 128.
BODY = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128)
HEAD = 64 * 288
JOB = Workload("job", requests=5, shared_tokens=10, prompt_tokens=2, output_tokens=3)


def roofline_seconds(folder, peaks, quantize=None, **more):
    return Roofline(folder, read_config(folder), quantize, "float16", peaks, **more).seconds(JOB)


@pytest.mark.parametrize(
    ("quantize", "on_gpu", "rate"), [("int8", False, 1), ("int4", True, 1), ("fp8", True, 2)]
)
def test_the_roofline_counts_each_distinct_tokens_arithmetic_once(tmp_path, quantize, on_gpu, rate):
    matmuls = 2 * (BODY * (10 + 5 * 4) + HEAD * 5 * 3)
    pairs = sum(range(1, 11)) + 5 * (11 + 12 + 13 + 14)
    seconds = roofline_seconds(tiny_model(tmp_path), Peaks(1, math.inf), quantize, on_gpu=on_gpu)
    assert seconds == pytest.approx(matmuls / rate + 2 * pairs * 4 * 64)


@pytest.mark.parametrize(
    ("quantize", "size", "cache"),
    [(None, 2, None), ("int8", 1, "int8"), ("int4", 0.5, None), ("fp8", 1, None)],
)
def test_the_roofline_reads_weights_and_a_shared_prefix_once_a_step(
    tmp_path, quantize, size, cache
):
    keys = (10 + 5 * 3) + (10 + 5 * 4)
    seconds = roofline_seconds(tiny_model(tmp_path), Peaks(math.inf, 1), quantize, kv_dtype=cache)
    assert seconds == pytest.approx(
        2 * (BODY + HEAD) * size + 2 * keys * 2 * 32 * (1 if cache else 2)
    )


@pytest.mark.parametrize(("form", "like"), [("fp8", "fp8"), ("gptq-8", None)])
def test_a_checkpoint_s_format_decides_the_rate_of_its_products(tmp_path, form, like):
    plain, peaks = tiny_model(tmp_path / "source"), Peaks(1, math.inf)
    folder, _ = quantize_model(plain, tmp_path, *FORMATS[form])
    expected = roofline_seconds(plain, peaks, like, on_gpu=True)
    assert roofline_seconds(folder, peaks, on_gpu=True) == expected


@pytest.mark.parametrize(
    ("seconds", "context", "longest"),
    [(0, 4096, 8), (600, 4096, 256), (1e9, 1100, 512), (1e9, 4096, 1024)],
)
def test_lengths_double_while_time_and_the_context_allow(monkeypatch, seconds, context, longest):
    spent = []
    clock = SimpleNamespace(monotonic=lambda: sum(spent), perf_counter=lambda: sum(spent))
    monkeypatch.setattr(workloads, "time", clock)
    jobs = standard_workloads(2)[:1]
    timings = list(time_workloads(jobs, lambda _, count: spent.append(count), 99, context, seconds))
    assert timings[-1].workload.output_tokens == longest
    assert timings[-1].describe()["output_tokens_per_second"] == 2
