"""The time that a workload would take at the device's peak rates, as torch reaches them.

Prompts are bound by arithmetic. In each decode step, the matmuls take the longer of their
arithmetic and one read of the weights, and attention the longer of its arithmetic and one read of
the keys and values. A shared prefix is computed once, and read once a step.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from batchmill.worker.bench.workloads import Workload
from batchmill.worker.engine.transfer import fence
from batchmill.worker.loader.weight_files import local_weight_files
from batchmill.worker.models.config import ModelConfig

_TRIALS = 5


class Peaks(NamedTuple):
    flops: float  # in bfloat16 on a GPU, and float32 on a CPU
    bytes_per_second: float


def measure_peaks(device: torch.device) -> Peaks:
    on_gpu = device.type == "cuda"
    side, copied = (8192, 1 << 30) if on_gpu else (1024, 1 << 27)
    matrix = torch.randn(side, side, device=device).to(torch.bfloat16 if on_gpu else torch.float32)
    source, target = torch.ones(2, copied, dtype=torch.uint8, device=device)

    def quickest(work: Callable[[], object]) -> float:
        times = []
        for _ in range(_TRIALS):
            fence(device)()
            began = time.perf_counter()
            work()
            fence(device)()
            times.append(time.perf_counter() - began)
        return min(times)

    return Peaks(
        2 * side**3 / quickest(lambda: matrix @ matrix),
        2 * copied / quickest(lambda: target.copy_(source)),
    )


class Roofline:
    def __init__(
        self, folder: Path, config: ModelConfig, quantize: str | None, dtype: str, peaks: Peaks
    ) -> None:
        self._config = config
        self._peaks = peaks
        self._head = config.width * config.vocab_size
        self._key_bytes = 2 * config.kv_heads * config.head_dim * getattr(torch, dtype).itemsize
        if config.quantization:
            stored = sum(path.stat().st_size for path in local_weight_files(folder, config))
            self._weight_bytes = stored / (
                self._body(1 << 30) + (2 - config.tied_head) * self._head
            )
        elif quantize:
            self._weight_bytes = {"int8": 1, "int4": 0.5}[quantize]
        else:
            self._weight_bytes = min(getattr(torch, t).itemsize for t in (dtype, config.dtype))

    def seconds(self, workload: Workload) -> float:
        _, requests, shared, own, output = workload
        config, (flops, bandwidth) = self._config, self._peaks
        pair_seconds = 4 * config.heads * config.head_dim / flops  # of a query and a key
        key_seconds = self._key_bytes / bandwidth

        prompt_flops = self._body(1) * (shared + requests * own) + self._head * requests
        step_flops = (self._body(1) + self._head) * requests
        step_bytes = (self._body(requests) + self._head) * self._weight_bytes
        total = 2 * prompt_flops / flops
        total += (output - 1) * max(2 * step_flops / flops, step_bytes / bandwidth)
        for window in config.windows:
            seen = [min(end, window or end) for end in range(1, workload.length)]
            pairs = sum(seen[:shared]) + requests * sum(seen[shared : shared + own])
            total += pairs * pair_seconds
            for end, keys in enumerate(seen[shared + own :], start=own + 1):
                read = keys + (requests - 1) * min(keys, end)
                total += max(requests * keys * pair_seconds, read * key_seconds)
        return float(total)

    def _body(self, tokens: int) -> int:
        """The weights of the layers that a step of this many tokens can meet."""
        config, experts = self._config, self._config.experts
        widths = [config.mlp_width] * config.layers
        if experts:
            met = min(experts.count, tokens * experts.per_token)
            for layer in experts.layers:
                widths[layer] = met * experts.width + (experts.shared_width or 0)
        attention = 2 * (config.heads + config.kv_heads) * config.head_dim
        return config.width * (config.layers * attention + 3 * sum(widths))
