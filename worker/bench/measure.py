"""Times the engine alone: tokens in, tokens out, with no store and no tokenizing."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from batchmill.kernels.select import choose_device
from batchmill.worker.bench import workloads
from batchmill.worker.bench.roofline import Peaks, Roofline, measure_peaks
from batchmill.worker.bench.workloads import Prompts, Timing, Workload, time_workload
from batchmill.worker.engine.request import EngineRequest, RequestFailed, SamplingParams
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.engine.startup import start_engine
from batchmill.worker.models.config import read_config

_GREEDY = SamplingParams(temperature=0)


class Bench:
    def __init__(
        self,
        folder: Path,
        machine: MachineOptions,
        quantize: str | None,
        dtype: str | None = None,
        kv_dtype: str | None = None,
    ) -> None:
        self._config = read_config(folder)
        device = choose_device(machine.device)
        devices = machine.tensor_parallel if device.type == "cuda" else 1
        peaks = Peaks(*(devices * rate for rate in measure_peaks(device)))
        began = time.monotonic()
        self._engine, environment = start_engine(
            folder, machine, quantize, dtype, kv_dtype=kv_dtype
        )
        self._roofline = Roofline(
            folder,
            self._config,
            quantize,
            environment.dtype,
            peaks,
            kv_dtype,
            device.type == "cuda",
        )
        self.facts: dict[str, Any] = {
            "environment": asdict(environment),
            "load_seconds": time.monotonic() - began,
            "peaks": peaks._asdict(),
        }

    def run(self, requests: int, seconds: float) -> Iterator[dict[str, Any]]:
        """A row for each workload and scale. Raises RequestFailed if a request does."""
        limits = self._config.vocab_size, self._config.context_length, seconds
        standard = workloads.standard_workloads(requests)
        return map(self._row, workloads.time_workloads(standard, self._generate, *limits))

    def time(self, workload: Workload, sampling: SamplingParams = _GREEDY) -> dict[str, Any]:
        """The row of one workload, at its own size."""
        generate = partial(self._generate, sampling=sampling)
        return self._row(time_workload(workload, generate, self._config.vocab_size))

    def _row(self, timing: Timing) -> dict[str, Any]:
        limit = self._roofline.seconds(timing.workload)
        shares = {"roofline_seconds": limit, "share_of_roofline": limit / timing.seconds}
        return timing.describe() | shares

    def _generate(
        self, prompts: Prompts, output_tokens: int, sampling: SamplingParams = _GREEDY
    ) -> None:
        engine_requests = [EngineRequest(prompt, output_tokens, sampling) for prompt in prompts]
        for outcome in self._engine.generate(engine_requests):
            if isinstance(outcome, RequestFailed):
                raise outcome
