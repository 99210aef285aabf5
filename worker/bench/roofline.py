"""The time that a workload would take at the device's peak rates, as torch reaches them.

Prompts are bound by arithmetic. In each decode step, the matmuls take the longer of their
arithmetic and one read of the weights, and attention the longer of its arithmetic and one read of
the keys and values. A recurrent state is read and written once. A shared prefix is computed once,
and read once a step. A GPU multiplies 8-bit numbers at twice its 16-bit rate.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from batchmill.worker.bench.workloads import Workload
from batchmill.worker.checkpoint.reader import SCHEME_BITS
from batchmill.worker.checkpoint.weight_files import local_weight_files
from batchmill.worker.engine.transfer import fence
from batchmill.worker.models.blocks import (
    Attention,
    Block,
    Experts,
    LinearAttention,
    Mlp,
    PerLayerEmbedding,
    ShortConvolution,
)
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.quantization import layout_of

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
        self,
        folder: Path,
        config: ModelConfig,
        quantize: str | None,
        dtype: str,
        peaks: Peaks,
        kv_dtype: str | None = None,
        on_gpu: bool = False,
    ) -> None:
        self._blocks = config.decoder.blocks
        self._kv_itemsize = getattr(torch, kv_dtype or dtype).itemsize
        self._peaks = peaks
        layout = layout_of(config.quantization)
        scheme = layout.name if layout else quantize or ""
        has_8_bit_products = on_gpu and (scheme == "int8" or scheme.endswith("fp8"))
        self._matmul_flops = peaks.flops * (2 if has_8_bit_products else 1)
        self._head = config.decoder.final_norm.size * config.vocab_size
        if config.quantization:
            stored = sum(path.stat().st_size for path in local_weight_files(folder, config))
            tables = 1 if config.decoder.tied_embeddings else 2
            self._weight_bytes = stored / (self._body(1 << 30) + tables * self._head)
        elif quantize:
            self._weight_bytes = SCHEME_BITS[quantize] / 8
        else:
            self._weight_bytes = min(getattr(torch, t).itemsize for t in (dtype, config.dtype))

    def seconds(self, workload: Workload) -> float:
        _, requests, shared, own, output = workload
        flops, bandwidth = self._peaks
        prompt_flops = self._body(1) * (shared + requests * own) + self._head * requests
        step_flops = (self._body(1) + self._head) * requests
        step_bytes = (self._body(requests) + self._head) * self._weight_bytes
        total = 2 * prompt_flops / self._matmul_flops
        total += (output - 1) * max(2 * step_flops / self._matmul_flops, step_bytes / bandwidth)
        for block in (block for block in self._blocks if isinstance(block, Attention)):
            pair_seconds = 4 * block.num_heads * block.head_dim / flops  # of a query and a key
            key_seconds = 2 * block.num_kv_heads * block.head_dim * self._kv_itemsize / bandwidth
            seen = [min(end, block.window or end) for end in range(1, workload.length)]
            pairs = sum(seen[:shared]) + requests * sum(seen[shared : shared + own])
            total += pairs * pair_seconds
            for end, keys in enumerate(seen[shared + own :], start=own + 1):
                read = keys + (requests - 1) * min(keys, end)
                total += max(requests * keys * pair_seconds, read * key_seconds)
        for linear in (block for block in self._blocks if isinstance(block, LinearAttention)):
            state_bytes = 4 * linear.value_heads * linear.key_dim * linear.value_dim
            total += (output - 1) * requests * 2 * state_bytes / bandwidth
        return float(total)

    def _body(self, tokens: int) -> int:
        """The weights of the layers that a step of this many tokens can meet."""
        return sum(_weights_met(block, tokens) for block in self._blocks)


def _weights_met(block: Block, tokens: int) -> int:
    match block:
        case Attention():
            heads = (3 if block.gate else 2) * block.num_heads
            heads += 0 if block.kv_layer else 2 * block.num_kv_heads
            return heads * block.head_dim * block.hidden_size
        case LinearAttention():
            keys, values = block.key_heads * block.key_dim, block.value_heads * block.value_dim
            return (2 * keys + 3 * values) * block.hidden_size
        case ShortConvolution():
            return 4 * block.hidden_size**2
        case PerLayerEmbedding():
            return 3 * block.table_shape[1] * block.hidden_size
        case Mlp():
            return (3 if block.activation else 2) * block.hidden_size * block.intermediate_size
        case Experts():
            routed = min(block.count, tokens * block.per_token) * _weights_met(block.expert, tokens)
            return routed + (_weights_met(block.shared.mlp, tokens) if block.shared else 0)
