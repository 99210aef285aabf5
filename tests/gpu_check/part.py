"""One part of the check, in a process of its own. A part fails by raising.

Findings are written as they are made, a line each, so that a crash or a timeout loses none.
"""

import faulthandler
import json
import logging
import os
import sys
import tempfile
import time
import traceback
from functools import cached_property
from importlib import import_module, metadata
from pathlib import Path

import torch

from batchmill import kernels
from batchmill.kernels.select import choose_device, make_backend
from batchmill.worker.engine.model_runner.cuda_graphs import record
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.transfer import fence

TIMED_SECONDS, MOST_REPLAYS = 0.005, 20


class Part:
    def __init__(self, folder, work, device, capability, toy, scale, backend, requests):
        self.work, self.capability, self.toy, self.scale = Path(work), capability, toy, scale
        self.backend, self.requests = backend, requests
        self._folder, self._device = Path(folder), device

    @cached_property
    def device(self):
        """Lazily, because a process that has used CUDA may not fork."""
        return choose_device(self._device)

    @property
    def dtype(self):
        """The 16-bit type to try. Triton's interpreter has no bfloat16."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float16

    def note(self, **findings):
        self._write(findings, is_item=False)

    def add(self, **items):
        """Append to the findings of these names, which are lists."""
        self._write(items, is_item=True)

    def _write(self, findings, is_item):
        with (self._folder / "findings.jsonl").open("a") as file:
            file.writelines(f"{json.dumps([*finding, is_item])}\n" for finding in findings.items())

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def triton(self):
        return make_backend("triton", self.device, self.dtype)

    def machine(self, **options):
        """On a CPU, the interpreter would be too slow for a whole engine's steps."""
        is_built = any(Path(kernels.__file__).parent.glob("cpu/_portable.*"))
        backend = "auto" if self.device.type == "cuda" or is_built else "reference"
        return MachineOptions(str(self.device), backend, threads=1 if self.toy else None, **options)

    def seconds_of(self, step):
        """The device's time alone: the step is replayed as a graph."""

        def mean_of(count):
            fence(self.device)()
            began = time.perf_counter()
            for _ in range(count):
                replay()
            fence(self.device)()
            return (time.perf_counter() - began) / count

        step()
        (replay,) = record([step], self.device)
        return mean_of(min(1 + int(TIMED_SECONDS / mean_of(1)), MOST_REPLAYS))


class Warnings(logging.Handler):
    """A replaced kernel, a failed capture and a shortage of memory each fail the part."""

    def __init__(self, part):
        super().__init__(logging.WARNING)
        self.part = part

    def emit(self, record):
        self.part.add(warnings=record.getMessage())


def host(part):
    if part.device.type == "cuda":
        from batchmill.kernels.gpu.tiles import card_for

        card = torch.cuda.get_device_properties(part.device)
        capability = 10 * card.major + card.minor
        part.note(gpu=card.name, gpus=torch.cuda.device_count(), cuda=torch.version.cuda)
        part.note(capability=capability, gpu_memory_gb=card.total_memory >> 30)
        part.note(tiles_timed_on=card_for(f"sm_{capability}").timed_on)
    versions = {package.name: package.version for package in [*metadata.distributions()][::-1]}
    wanted = ("torch", "triton", "numpy", "tokenizers", "transformers", "llguidance", "pytest")
    part.note(python=sys.version, versions={name: versions.get(name) for name in wanted})


def main():
    order = json.loads(sys.argv[1])
    # A crash or a hang then leaves its stack in the report.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(order["deadline"] - time.time() - 2, 1))
    logging.basicConfig()
    part = Part(**order["part"])
    logging.getLogger("batchmill").addHandler(Warnings(part))
    module, function = order["function"].split(".")
    status = 0
    try:
        getattr(import_module(module), function)(part, **order["arguments"])
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # NCCL can hang in an orderly exit while graphs hold on to it


if __name__ == "__main__":
    main()
