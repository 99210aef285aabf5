"""`make gpu-check` on the CPU, so that it works on the day that there is a GPU."""

import json
import runpy
import shutil
import subprocess
import sys
import threading
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest

from testkit.needs import ROOT

SCRIPT = runpy.run_path(str(ROOT / "tests/gpu_check/check.py"))

# Loaded by every process of the check: what a bare GPU host lacks cannot be imported.
BARE_HOST = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
for name in "boto3 celery hypothesis llguidance openai orjson pydantic redis".split():
    sys.modules[name] = None
"""


@pytest.mark.timeout(1800)
def test_every_part_runs_from_a_bare_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("kernels", "worker", "tests"):
        shutil.copytree(ROOT / folder, checkout / folder)
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / file, checkout)
    (checkout / "tests/support/sitecustomize.py").write_text(BARE_HOST)

    options = [f"PYTHON={sys.executable}", "CHECK=--device cpu --seconds 1700"]
    ended = subprocess.run(["make", "-C", checkout, "gpu-check", *options], check=False)
    report = json.loads((checkout / "out/gpu-check.json").read_text())
    assert ended.returncode == 0, [p for p in report["parts"].values() if p["status"] != "passed"]
    assert report["passed"] and report["toy"]
    assert len(report["parts"]["invariance mixtral int4"]["equal_bits"]) == 5
    assert report["parts"]["invariance mixtral int4"]["launches_without_waiting"]
    assert {row["name"] for row in report["speed"]} == SCRIPT["WORKLOADS"]
    assert [row["weights"] for row in report["speed"]] == ["bf16"] * 2 + ["int8"] * 2 + ["int4"] * 2
    assert all(row["times_transformers"] > 0 for row in report["speed"])


def test_it_goes_on_after_parts_that_fail_or_hang(tmp_path):
    options = Namespace(toy=True, device="cpu", seconds=600, report=tmp_path / "report.json")
    check = SCRIPT["Check"](tmp_path, options)
    hung = check.execute(["-c", "import time; time.sleep(600)"], time.time())
    assert hung["status"] == "timed out"

    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    check.run()
    report = json.loads(options.report.read_text())
    assert not report["passed"] and len(report["parts"]) == 8
    assert all("no torch here" in part["output"] for part in report["parts"].values())


@pytest.mark.parametrize(
    "status, timed, verdict",
    [
        ("timed out", [], "timed out"),
        ("timed out", ["distinct"], "timed out"),
        ("timed out", ["distinct", "shared-prefix", "distinct"], "cut short"),
        ("failed", ["distinct", "shared-prefix"], "failed"),
    ],
)
def test_a_benchmark_must_time_every_workload(status, timed, verdict):
    result = {"status": status, "runs": [{"name": name} for name in timed]}
    assert SCRIPT["verdict"](result) == verdict


def test_a_ratio_names_the_size_that_it_was_measured_at(capsys):
    job = {"name": "distinct", "requests": 4, "shared_tokens": 0, "share_of_roofline": 0.5}

    def run(tokens, seconds):
        sizes = {"prompt_tokens": tokens, "output_tokens": tokens}
        return job | sizes | {"seconds": seconds, "output_tokens_per_second": 4 * tokens / seconds}

    parts = {
        "speed bf16": {"runs": [run(8, 1), run(16, 4)]},
        "speed int8": {},
        "speed int4": {},
        "speed transformers": {"runs": [run(8, 3)]},
    }
    SCRIPT["summarize"]({"speed": SCRIPT["compare"](parts), "toy": False})
    assert capsys.readouterr().out == (
        "bf16 distinct, 4 x 0+16 in and 16 out: 16 tokens/s, 50% of the roofline; "
        "3.0 times transformers, at 8 out\n"
    )


@pytest.mark.parametrize(
    "device, visible, seen",
    [
        ("cuda:1", None, "1 0"),
        ("cuda:1", "4,GPU-ab,6", "GPU-ab 0"),
        ("cuda:3", "4,5", " 0"),
        ("auto", "4,5", "4,5 0"),
        ("cpu", "4,5", " 1"),
    ],
)
def test_the_kernel_tests_see_only_the_chosen_device(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, device: str, visible: str | None, seen: str
) -> None:
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (tmp_path / "pytest.py").write_text(
        "from os import environ as e; print(e['CUDA_VISIBLE_DEVICES'], e['TRITON_INTERPRET'])"
    )
    check = SCRIPT["Check"](tmp_path, Namespace(toy=True, device=device))
    check.conformance("rows", "float16", time.time() + 60)
    assert check.report["parts"]["kernels rows float16"]["output"] == f"{seen}\n"


def test_small_parts_run_beside_as_many_large_ones_as_fit() -> None:
    started, first_four = [], threading.Barrier(4, timeout=60)

    def work(name: str) -> None:
        started.append(name)
        if name != "c":
            first_four.wait()

    sizes = {"a": 9, "b": 9, "c": 9, "d": 1, "e": 1}
    SCRIPT["run_within"]([(size, partial(work, name)) for name, size in sizes.items()], 8, 22)
    assert started[4:] == ["c"]
