"""`make gpu-check`: proves the kernels and the engine on this GPU, times them, and writes a report.

It installs and downloads nothing. Each part is a process with a deadline, so one that fails,
crashes or hangs costs only itself. Without a GPU, it runs at toy size on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

PROOF_SHARE = 0.55  # of the time, at most; the rest is for the benchmarks, one at a time
GB_FOR_A_MODEL, GB_FOR_KERNEL_TESTS = 9, 1  # of the GPU's memory, by arithmetic
CONFORMANCE = ["linear", "attention", "experts", "sampler", "rows"]
FORMATS = {"bf16": None, "int8": "int8", "int4": "int4"}
INVARIANCE = [
    *(("llama", name) for name in FORMATS),
    ("qwen", "bf16"),
    ("mixtral", "bf16"),
    ("mixtral", "int4"),
]
WORKLOADS = {"distinct", "shared-prefix"}
PASSING = {"passed", "cut short", "skipped"}
TARGETS = {"times_transformers": 3.0, "share_of_roofline": 0.6}  # on one H100
SPEED = (
    "{weights} {name}, {requests} x {shared_tokens}+{prompt_tokens} in and {output_tokens} out: "
    "{output_tokens_per_second:,.0f} tokens/s, {share_of_roofline:.0%} of the roofline"
)
RATIO = "; {times_transformers:.1f} times transformers, at {compared_at_output_tokens} out"


class Check:
    def __init__(self, scratch, options):
        self.scratch, self.options = scratch, options
        self.report = {"format": 1, "passed": False, "parts": {}}
        self.toy = options.toy
        (scratch / "batchmill").mkdir()
        for package in ("kernels", "worker"):
            (scratch / "batchmill" / package).symlink_to(ROOT / package)
        self.environment = {
            "BATCHMILL_CACHE": str(scratch / "cache"),
            "TRITON_CACHE_DIR": str(scratch / "triton"),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, [scratch, ROOT / "tests/support", HERE])),
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": "0",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def run(self):
        began, seconds = time.time(), self.options.seconds
        host = self.part("host", began + seconds * PROOF_SHARE, "host")
        self.report["toy"] = self.toy = self.toy or "gpu" not in host
        cores, memory = len(os.sched_getaffinity(0)), host.get("gpu_memory_gb", 0)
        run_within(self.proofs(began + seconds * PROOF_SHARE), cores, memory)

        benchmarks = [(name, "speed", {"quantize": q}) for name, q in FORMATS.items()]
        benchmarks.append(("transformers", "transformers_speed", {}))
        for done, (name, function, arguments) in enumerate(benchmarks):
            share = (began + seconds - time.time()) / (len(benchmarks) - done)
            self.part(f"speed {name}", time.time() + share, function, arguments)

        parts = self.report["parts"]
        self.report |= {
            "passed": all(part["status"] in PASSING for part in parts.values()),
            "seconds": time.time() - began,
            "targets_on_an_h100": TARGETS,
            "speed": compare(parts),
        }
        self.save()

    def proofs(self, deadline):
        """The memory that each takes, and its work. The longest come first."""
        for model, name in INVARIANCE[-1:] if self.toy else INVARIANCE:
            arguments = {"model": f"{model}-layers", "quantize": FORMATS[name]}
            title = f"invariance {model} {name}"
            yield GB_FOR_A_MODEL, partial(self.part, title, deadline, "invariance", arguments)
        arguments = {"model": "mixtral-layers"}
        yield GB_FOR_A_MODEL, partial(self.part, "two ranks", deadline, "ranks", arguments)
        for kernel in CONFORMANCE[-1:] if self.toy else CONFORMANCE:
            for dtype in ["float16"] if self.toy else ["bfloat16", "float16", "float32"]:
                yield GB_FOR_KERNEL_TESTS, partial(self.conformance, kernel, dtype, deadline)

    def conformance(self, kernel, dtype, deadline):
        tests = [str(ROOT / f"tests/kernels/test_{kernel}.py"), "-k", f"triton-{dtype}"]
        command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
        result = self.execute(command, deadline, only_device(self.options.device))
        self.record(f"kernels {kernel} {dtype}", result)

    def part(self, name, deadline, function, arguments=None):
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            device = self.options.device
            part = {"folder": folder, "deadline": deadline, "device": device, "toy": self.toy}
            order = {"function": function, "part": part, "arguments": arguments or {}}
            result = self.execute(["-m", "parts", json.dumps(order)], deadline)
            with suppress(FileNotFoundError, ValueError):
                for line in Path(folder, "findings.jsonl").read_text().splitlines():
                    result |= json.loads(line)
        return self.record(name, result | {"status": verdict(result)})

    def execute(self, command, deadline, variables=None):
        began = time.time()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", *command],
                cwd=ROOT,
                env=self.environment | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                code = process.wait(max(deadline - began, 0))
                status = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                process.kill()
                code, status = process.wait(), "timed out"
            log.seek(0)
            output = log.read()[-8000 if code else -500 :]
        seconds = time.time() - began
        return {"status": status, "exit_status": code, "seconds": seconds, "output": output}

    def record(self, name, result):
        self.report["parts"][name] = result
        print(f"{name:32}{result['status']:10}{result['seconds']:5.0f} s", flush=True)
        return result

    def save(self):
        self.options.report.parent.mkdir(parents=True, exist_ok=True)
        self.options.report.write_text(json.dumps(self.report, indent=2))


def verdict(result):
    """A benchmark may run out of time on a scale too many, once it has timed every workload."""
    if "warnings" in result:
        return "failed"
    if "skipped" in result:
        return "skipped"
    timed = {run["name"] for run in result.get("runs", [])}
    if result["status"] == "timed out" and timed == WORKLOADS:
        return "cut short"
    return result["status"]


def only_device(device: str) -> dict[str, str]:
    """The variables under which the first device that a process finds is this one."""
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    index = device.partition(":")[2]
    if not index.isdecimal():
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        index = "".join(visible.split(",")[int(index) :][:1])
    return {"CUDA_VISIBLE_DEVICES": index}


def run_within(jobs: Iterable[tuple[int, Callable[[], object]]], cores: int, memory: int) -> None:
    """Start each (size, work) as soon as a core and that much memory are free, or all are."""
    waiting, running = list(jobs), dict[Future[object], int]()
    with ThreadPoolExecutor(cores) as pool:
        while waiting or running:
            for size, work in list(waiting):
                if not running or (len(running) < cores and sum(running.values()) + size <= memory):
                    running[pool.submit(work)] = size
                    waiting.remove((size, work))
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                del running[ended]
                ended.result()


def compare(parts):
    """Each workload at the largest scale reached, and the ratio at the largest that both did."""

    def runs(name):
        rows = parts[f"speed {name}"].get("runs", [])
        return {(row["name"], row["prompt_tokens"], row["output_tokens"]): row for row in rows}

    rival, rows = runs("transformers"), {}
    for name in FORMATS:
        for job, run in runs(name).items():
            row = rows.setdefault((name, job[0]), {"weights": name})
            row |= run
            if job in rival:
                row["times_transformers"] = rival[job]["seconds"] / run["seconds"]
                row["compared_at_output_tokens"] = run["output_tokens"]
    return list(rows.values())


def summarize(report):
    for row in report["speed"]:
        print((SPEED + RATIO if "times_transformers" in row else SPEED).format(**row))
    if report["toy"]:
        print("This ran at toy size: it proves nothing about a GPU, and its figures mean nothing.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "out/gpu-check.json")
    parser.add_argument("--seconds", type=float, default=460, help="the time for all the parts")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--toy", action="store_true", help="tiny models, even on a GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        check = Check(Path(scratch), options)
        check.run()
    summarize(check.report)
    print(f"{'Passed' if check.report['passed'] else 'FAILED'}. The report is {options.report}.")
    sys.exit(not check.report["passed"])


if __name__ == "__main__":
    main()
