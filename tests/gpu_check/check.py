"""`make gpu-check`: proves the kernels and the engine on this GPU, tunes them, and times them.

It installs and downloads nothing. Without a GPU, it runs at toy size on the CPU.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import plan
from processes import execute, interrupt, only_device, run_within
from report import Report, summarize

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORK = ROOT / "out/gpu-check"
HOST_SECONDS = 120
OVERRUN = 1.5  # a stage may take this many times its share of the time that is left
MOST_OF_THE_REST = 0.8  # so that a hung part leaves the later stages some time


class Check:
    def __init__(self, scratch, options):
        self.scratch, self.options = scratch, options
        self.report = Report(options.report)
        self.toy, self.host = options.toy, {}
        # A copy, so that tuned tiles can be tried without touching the checkout.
        for package in ("kernels", "worker", "jobs"):
            shutil.copytree(ROOT / package, scratch / "batchmill" / package)
        for wheel in options.work.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        self.environment = {
            "BATCHMILL_CACHE": str(scratch / "cache"),
            "TRITON_CACHE_DIR": str(options.work / "triton"),
            "OMP_NUM_THREADS": "4",  # many parts run at once
            **os.environ,
            **only_device(options.device),
            "PYTHONPATH": os.pathsep.join(map(str, [scratch, ROOT / "tests/support", HERE])),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def run(self):
        options, end = self.options, time.time() + self.options.seconds
        self.use_tuned_tiles()
        self.host = self.part(plan.Task("host", "part.host", {}), time.time() + HOST_SECONDS)
        self.report.content["toy"] = self.toy = self.toy or "gpu" not in self.host
        stages = plan.select(plan.commands(self.toy, options.checkpoints), options.parts)
        cores, memory = len(os.sched_getaffinity(0)), self.host.get("gpu_memory_gb", 0)
        for index, stage in enumerate(stages if self.host["status"] == "passed" else []):
            share = stage.weight / sum(later.weight for later in stages[index:])
            allowed = max(share, min(OVERRUN * share, MOST_OF_THE_REST))
            deadline = time.time() + allowed * (end - time.time())
            jobs = [(task.gigabytes, partial(self.part, task, deadline)) for task in stage.tasks]
            run_within(jobs, cores, memory)
            self.use_tuned_tiles()
        self.report.finish()

    def use_tuned_tiles(self):
        for table in self.options.work.glob("tiles/*.json"):
            shutil.copy(table, self.scratch / "batchmill/kernels/gpu/tiles")

    def part(self, task, deadline):
        options = self.options
        is_interpreted = self.host and "gpu" not in self.host and not task.is_offline
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            settings = {
                "folder": folder,
                "work": str(options.work),
                "device": options.device.partition(":")[0],
                "capability": self.host.get("capability", 90),
                "toy": self.toy,
                "scale": options.scale,
                "backend": options.backend,
                "requests": options.requests and str(options.requests.resolve()),
            }
            order = {"function": task.function, "part": settings, "arguments": task.arguments}
            order["deadline"] = deadline
            environment = self.environment | {"TRITON_INTERPRET": "1" if is_interpreted else "0"}
            result = execute(["-m", "part", json.dumps(order)], deadline, environment)
            with suppress(FileNotFoundError, ValueError):  # a killed part may leave half a line
                for line in Path(folder, "findings.jsonl").read_text().splitlines():
                    name, value, is_item = json.loads(line)
                    result[name] = [*result.get(name, []), value] if is_item else value
        return self.report.add(task.name, result)


def checkpoints_in(path):
    folder = Path(path).resolve()
    configs = [*folder.glob("config.json")] or sorted(folder.glob("*/config.json"))
    if not configs:
        raise argparse.ArgumentTypeError(f"{path} is no checkpoint, and holds none")
    return [config.parent for config in configs]


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=["prove"], help="prove, tune or measure; or names of parts")
    add("--work", type=lambda path: Path(path).resolve(), default=WORK, help="for what is kept")
    add("--report", type=Path, help="by default in --work, and named after the command")
    add("--seconds", type=float, default=460, help="the time for all the parts")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--toy", action="store_true", help="tiny models, even on a GPU")
    add("--scale", type=float, default=1, help="of the speed parts' prompts and outputs")
    add("--checkpoints", type=checkpoints_in, default=[], help="for `run`: one, or a folder")
    add("--backend", default="triton", help="for `run`: triton, cpu or reference")
    add("--requests", type=Path, help="for `run`: an input file of your own")
    options = parser.parse_intermixed_args(arguments)
    commands = plan.commands(options.toy, options.checkpoints)
    name = options.parts[0] if options.parts[0] in commands else "parts"
    options.report = options.report or options.work / f"{name}.json"
    return options


def main():
    options = parse()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        check = Check(Path(scratch), options)
        try:
            check.run()
        except plan.UnknownPart as error:
            sys.exit(str(error))
    summarize(content := check.report.content)
    print(f"{'Passed' if content['passed'] else 'FAILED'}. The report is {options.report}.")
    sys.exit(not content["passed"])


if __name__ == "__main__":
    main()
