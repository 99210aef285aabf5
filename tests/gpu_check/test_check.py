"""The machinery of `make gpu-check`. `make test-gpu-check` runs its parts, at toy size."""

import json
import sys
import threading
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from batchmill.kernels.gpu.tiles import MatmulTile

sys.path.append(str(Path(__file__).parent))
check, plan, processes, report, tuner = map(
    import_module, ["check", "plan", "processes", "report", "tuner"]
)

STAND_INS = """
import json, sys, time
from pathlib import Path

order = json.loads(sys.argv[1])
with Path(order["part"]["folder"], "findings.jsonl").open("a") as findings:
    print(json.dumps(["reached", order["function"], True]), file=findings)
    if order["function"] == "engines.two_ranks":
        saved = json.loads(Path(order["part"]["work"], "parts.json").read_text())
        table = Path(__file__).with_name("batchmill") / "kernels/gpu/tiles/sm_90.json"
        print(json.dumps(["saw", [saved["finished"], *saved["parts"]], False]), file=findings)
        print(json.dumps(["table", table.read_text(), False]), file=findings)
if order["function"] == "engines.kill":
    sys.exit("a fault")
"""


def names(stages):
    return [[task.name for task in stage.tasks] for stage in stages]


def test_parts_are_chosen_by_name_and_run_once():
    commands = plan.commands(toy=False, checkpoints=[Path("/models/small")])
    chosen = plan.select(commands, ["speed bf16", "invariance mixtral", "run", "launches *3"])
    mixtral = [f"invariance mixtral {weights}" for weights in ("bf16", "int4", "int8")]
    assert names(chosen) == [
        ["run small", *mixtral, "launches int3"],
        ["speed bf16"],
    ]
    assert plan.select(commands, ["tune"]) == commands["tune"]
    with pytest.raises(plan.UnknownPart, match=r"'sped'.*speed bf16"):
        plan.select(commands, ["sped"])


def test_the_report_is_saved_after_each_part_and_the_rest_go_on_after_a_fault(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    (work / "tiles").mkdir(parents=True)
    (work / "tiles/sm_90.json").write_text("tuned")
    options = check.parse(["kill", "two ranks", "--work", str(work)])
    run = check.Check(scratch, options)
    (scratch / "part.py").write_text(STAND_INS)
    run.run()

    saved = json.loads((work / "parts.json").read_text())
    assert saved["finished"] and not saved["passed"]
    killed, last = saved["parts"]["kill"], saved["parts"]["two ranks"]
    assert (killed["status"], killed["reached"]) == ("failed", ["engines.kill"])
    assert "a fault" in killed["output"]
    assert (last["status"], last["saw"], last["table"]) == (
        "passed",
        [False, "host", "kill"],
        "tuned",
    )


def test_a_part_that_hangs_is_ended_with_the_processes_that_it_started():
    script = "import subprocess as s; p = s.Popen(['sleep', '600']); print(p.pid); p.wait()"
    hung = processes.execute(["-c", script], time.time() + 3, None)
    assert hung["status"] == "timed out"
    for child in map(int, hung["output"].split()):
        deadline = time.monotonic() + 60
        while child in {
            p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"
        }:
            assert time.monotonic() < deadline


@pytest.mark.parametrize(
    "status, timed, verdict",
    [
        ("timed out", [], "timed out"),
        ("timed out", ["distinct"], "timed out"),
        ("timed out", ["distinct", "shared-prefix", "distinct"], "cut short"),
        ("timed out", ["distinct", "shared-prefix", "short"], "cut short"),
        ("failed", ["distinct", "shared-prefix"], "failed"),
    ],
)
def test_a_benchmark_must_time_every_workload(status, timed, verdict):
    result = {"status": status, "runs": [{"name": name} for name in timed]}
    assert report.verdict(result) == verdict


def test_a_ratio_names_the_size_that_it_was_measured_at(capsys):
    job = {"name": "distinct", "requests": 4, "shared_tokens": 0, "share_of_roofline": 0.5}

    def run(tokens, seconds):
        sizes = {"prompt_tokens": tokens, "output_tokens": tokens}
        return job | sizes | {"seconds": seconds, "output_tokens_per_second": 4 * tokens / seconds}

    parts = {
        "speed bf16": {"weights": "bf16", "runs": [run(8, 1), run(16, 4)]},
        "speed int8": {},
        "speed transformers": {"runs": [run(8, 3)], "attention": "sdpa"},
    }
    report.summarize({"speed": report.compare(parts), "toy": False})
    assert capsys.readouterr().out == (
        "bf16 distinct, 4 x 0+16 in and 16 out: 16 tokens/s, 50% of the roofline; "
        "3.0 times transformers (sdpa), at 8 out\n"
    )


@pytest.mark.parametrize(
    "device, visible, seen",
    [
        ("cuda:1", None, "1,2"),
        ("cuda:1", "4,GPU-ab,6", "GPU-ab,6"),
        ("cuda:3", "4,5", ""),
        ("auto", "4,5", None),
        ("cpu", "4,5", ""),
    ],
)
def test_the_chosen_device_is_the_first_that_a_part_sees(monkeypatch, device, visible, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert processes.only_device(device).get("CUDA_VISIBLE_DEVICES") == seen


def test_small_parts_run_beside_as_many_large_ones_as_fit():
    started, first_four = [], threading.Barrier(4, timeout=60)

    def work(name):
        started.append(name)
        if name != "c":
            first_four.wait()

    sizes = {"a": 9, "b": 9, "c": 9, "d": 1, "e": 1}
    processes.run_within([(size, partial(work, name)) for name, size in sizes.items()], 8, 22)
    assert started[4:] == ["c"]


def test_the_tuner_takes_the_fastest_tiles_whose_bits_never_differ():
    small, large, inexact = (MatmulTile(64, rows, 64, 4, 4) for rows in (32, 256, 128))
    timings = [
        (4096, 32, {small: 1.0, large: 3.0, inexact: 0.1}),
        (4096, 64, {small: 2.0, large: 3.0, inexact: None}),
        (4096, 256, {small: 8.0, large: 3.0, inexact: 0.1}),
        (1024, 256, {small: 2.0, large: 3.0, inexact: 0.1}),
    ]
    assert tuner.fit_table(timings) == {1024: {256: small}, 4096: {64: small, 256: large}}


def test_the_tuner_keeps_few_tiles():
    tiles = [MatmulTile(64, 32, 64, 4, stages) for stages in range(9)]
    timings = [(n, 32, {tile: 1.0 + abs(n - tile.stages) for tile in tiles}) for n in range(9)]
    table = tuner.fit_table(timings)
    assert len({by_rows[32] for by_rows in table.values()}) == tuner.MOST_TILES
    assert all(abs(outputs - by_rows[32].stages) <= 1 for outputs, by_rows in table.items())


def test_the_tuner_finds_a_tile_that_changes_a_bit(monkeypatch):
    from batchmill.kernels.gpu.linear import TritonLinear

    exact, inexact = (MatmulTile(64, rows, 128, 4, 1) for rows in (32, 64))
    multiply = TritonLinear.__call__

    def nudged(kernel, x):
        y = multiply(kernel, x)
        if kernel.card.dense.get(1) == {1: inexact}:
            y[-1, -1] *= 1.01
        return y

    monkeypatch.setattr(TritonLinear, "__call__", nudged)
    part = import_module("part").Part(".", ".", "auto", 90, True, 1, "triton", None)
    monkeypatch.setattr(part, "add", lambda **items: None)
    timings = tuner.time_shape(part, part.triton(), "dense", (64, 128), [exact, inexact])
    assert all(times[exact] > 0 and times[inexact] is None for _, _, times in timings)
