"""The engine's options and findings, as the command line shows them."""

import json
import os
import subprocess
import sys

import pytest

from batchmill.jobs.cli import flags
from batchmill.jobs.errors import UsageError
from batchmill.worker.engine.settings import MachineOptions
from testkit import sabotage
from testkit.models import tiny_model
from testkit.quantizers import FORMATS, quantize_model

CLI = [sys.executable, "-P", "-m", "batchmill.jobs.cli"]

# `run`, with a runner whose engine has an 8-bit kernel that is wrong for small batches.
ENGINE = sabotage.engine_command("masked_zero_points")
RUNNER = f"""
from batchmill.worker.entrypoints import run
from batchmill.worker.serving import engine_server
run.main(lambda machine: engine_server.EngineServer(machine, {ENGINE}))
"""
SABOTAGED_CLI = f"""
from batchmill.jobs import cli, launch
launch.LOCAL_RUNNER = {[sys.executable, "-P", "-c", RUNNER]}
cli.main()
"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def test_a_replaced_kernel_is_on_stderr_and_in_the_manifest(tmp_path):
    folder, _ = quantize_model(tiny_model(tmp_path / "source"), tmp_path, *FORMATS["gptq-8"])
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi", "max_tokens": 4}\n')
    job = [tmp_path / "in.jsonl", "--out", tmp_path / "out", "--model", folder]
    machine = ["--device", "cpu", "--threads", 1, "--graphs", "--overlap"]
    ended = run(sys.executable, "-P", "-c", SABOTAGED_CLI, "run", *job, *machine)
    assert ended.returncode == 0, ended.stderr
    (entry,) = json.loads((tmp_path / "out/manifest.json").read_text())["provenance"]
    assert len(entry["fallbacks"]) == 4
    assert all(f"'{kernel}' FAILED" in ended.stderr for kernel in entry["fallbacks"])
    (warning,) = entry["warnings"]
    assert all(f"'{kernel}' (" in warning for kernel in entry["fallbacks"])
    assert f"Warning: {folder}: {warning}" in ended.stderr


def test_flags_and_variables_reach_the_machine(monkeypatch):
    variables = {"BATCHMILL_GRAPHS": "1", "BATCHMILL_HANG_SECONDS": "2.5", "BATCHMILL_CACHE": "/c"}
    monkeypatch.setattr(os, "environ", variables)
    others = {"hang_seconds": 2.5, "kernel_cache": "/c/triton"}
    assert MachineOptions(**flags.machine()) == MachineOptions(graphs=True, **others)
    switches = {"graphs": False, "overlap": False}
    assert MachineOptions(**flags.machine(**switches)) == MachineOptions(**switches, **others)


@pytest.mark.parametrize(
    ("name", "text"), [("GRAPHS", "maybe"), ("HANG_SECONDS", "0"), ("HANG_SECONDS", "nan")]
)
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"BATCHMILL_{name}", text)
    with pytest.raises(UsageError, match=f"BATCHMILL_{name} must be"):
        flags.machine()


def test_bench_reports_both_workloads(tmp_path):
    folder = tiny_model(tmp_path, "mixtral")
    options = ["--quantize", "int8", "--requests", 3, "--seconds", 0, "--threads", 1]
    ended = run(*CLI, "bench", "--model", folder, *options, "--kv-dtype", "int8", "--json")
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    assert report["environment"]["quantization"] == report["environment"]["kv_dtype"] == "int8"
    assert [row["name"] for row in report["runs"]] == ["distinct", "shared-prefix"]
    for row in report["runs"]:
        tokens = row["output_tokens_per_second"] * row["seconds"]
        assert tokens == pytest.approx(3 * row["output_tokens"])
        assert 0 < row["share_of_roofline"] < 1


def test_bench_names_a_missing_model(tmp_path):
    ended = run(*CLI, "bench", "--model", tmp_path / "nothing")
    assert ended.returncode == 1 and "no model folder" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize("command", ["worker", "serve --with-worker --port 0"])
def test_a_worker_without_its_device_stops_at_once(tmp_path, command):
    arguments = [*command.split(), "--device", "cuda:99", "--store", str(tmp_path)]
    ended = subprocess.run([*CLI, *arguments], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "Device cuda:99 is not there" in ended.stderr.splitlines()[-1]
    assert "worker_started" not in ended.stderr
