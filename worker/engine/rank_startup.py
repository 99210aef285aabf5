"""One rank's start: load its part of the model, then size its KV cache and record its graphs."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from batchmill.kernels import host
from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.interface import Backend, UnusableDevice
from batchmill.kernels.select import choose_device, device_fallback
from batchmill.worker.engine import fallbacks
from batchmill.worker.engine.distributed.group import Group
from batchmill.worker.engine.distributed.lockstep import LockstepRunner
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner.cache_size import cache_sizes, room_for_cache
from batchmill.worker.engine.model_runner.cuda_graphs import CudaGraphs
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.loader.load import load_model
from batchmill.worker.models.config import ModelInfo, read_config

BackendFactory = Callable[[str, torch.device, torch.dtype, int | None], Backend]

_TOKEN_BUDGET = {"cpu": 768, "cuda": 8192}
_MAX_SEQUENCES = {"cpu": 256, "cuda": 1024}
_NO_GRAPHS = "CUDA graphs could not be captured, so decoding is slower."

log = logging.getLogger(__name__)


class ReadyDevice:
    """A device with its checked back end, and the limits of a step on it."""

    def __init__(self, load: Load, device: torch.device, backend_factory: BackendFactory) -> None:
        folder, machine, quantize, dtype, _ = load
        self.token_budget, self.max_sequences = step_limits(machine, device)
        self.dtype = dtype or _default_dtype(read_config(folder), quantize, machine, device)
        self._machine_fallbacks = fallbacks.machine_fallbacks(machine, device)
        if machine.no_fallback:
            fallbacks.refuse(self._machine_fallbacks)
        elif unexpected_cpu := device_fallback(machine.device, machine.backend):
            log.warning("%s", unexpected_cpu.warning)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            keep_compiled_kernels(machine.kernel_cache)
        checked = fallbacks.StrictBackend if machine.no_fallback else CheckedBackend
        self.backend = checked(
            backend_factory(machine.backend, device, getattr(torch, self.dtype), _threads(machine))
        )

    @property
    def warnings(self) -> list[str]:
        """Why this device is slower than the options ask for."""
        found = self._machine_fallbacks + fallbacks.kernel_fallbacks(self.backend)
        return [fallback.warning for fallback in found]


class LoadedRank(ReadyDevice):
    """A decoder on one device: all of it, unless --tensor-parallel splits it."""

    def __init__(
        self,
        load: Load,
        group: Group,
        backend_factory: BackendFactory,
        before_loading: Callable[[Backend], object] | None = None,
    ) -> None:
        super().__init__(load, group.device, backend_factory)
        self._machine = load.machine
        self._group = group
        if before_loading:
            before_loading(self.backend)
        self.model = load_model(load.folder, self.backend, load.quantize, group.rank, load.kv_dtype)
        self._uses_reference = self.backend.name == "reference" or bool(self.backend.fallbacks)
        self._capture_failed = False

    @property
    def warnings(self) -> list[str]:
        warnings = super().warnings
        return [*warnings, _NO_GRAPHS] if self._capture_failed else warnings

    @torch.inference_mode()
    def make_model_runner(self) -> ModelRunner:
        """All the ranks call this together, and come to the same pool and the same graphs."""
        model, machine, group = self.model, self._machine, self._group
        room = group.minimum(room_for_cache(model, machine, self.token_budget))
        threads = (_threads(machine) or host.usable_cores()) if group.device.type == "cpu" else None
        sizes = cache_sizes(model, machine, room, self.max_sequences, self.token_budget)
        cache = KvCache(model, sizes, threads)
        is_split = group.rank.count > 1
        runner = LockstepRunner(model, cache, group) if is_split else ModelRunner(model, cache)
        if group.minimum(int(self._wants_graphs())):
            graphs = CudaGraphs(model, cache, self.token_budget, self.max_sequences)
            self._capture_failed = not group.minimum(int(graphs.capture()))
            runner.graphs = None if self._capture_failed else graphs
        return runner

    def _wants_graphs(self) -> bool:
        if self._group.device.type == "cpu" or self._machine.graphs is False:
            return bool(self._machine.graphs)
        if self._uses_reference:
            log.warning("CUDA graphs are off: the reference kernels cannot be captured.")
            return False
        return True


def step_limits(machine: MachineOptions, device: torch.device) -> tuple[int, int]:
    """The tokens and the sequences of a step. By default a full batch leaves room for prompts."""
    sequences = machine.max_sequences or _MAX_SEQUENCES[device.type]
    tokens = machine.max_batch_tokens or max(_TOKEN_BUDGET[device.type], 2 * sequences)
    return tokens, min(tokens, sequences)


def group_for(machine: MachineOptions, index: int) -> Group:
    """Ranks take consecutive GPUs, from the one that --device names."""
    device, count = choose_device(machine.device), machine.tensor_parallel
    if device.type == "cuda":
        if device.index + count > (found := torch.cuda.device_count()):
            raise UnusableDevice(
                f"--tensor-parallel {count} needs {count} GPUs from {device} on; {found} found."
            )
        device = torch.device("cuda", device.index + index)
    return Group(index, count, device)


def keep_compiled_kernels(folder: str | None) -> None:
    """Put Triton's cache beside the models', where it can outlive a container."""
    if folder is None or os.environ.get("TRITON_CACHE_DIR"):
        return
    with suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ["TRITON_CACHE_DIR"] = folder
    else:  # with nowhere to write, Triton compiles nothing
        log.warning("Cannot write to %s, so each start compiles the kernels anew.", folder)
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="batchmill-triton-")


def _threads(machine: MachineOptions) -> int | None:
    if machine.tensor_parallel == 1:
        return machine.threads
    return max(1, (machine.threads or host.usable_cores()) // machine.tensor_parallel)


def _default_dtype(
    info: ModelInfo, quantize: str | None, machine: MachineOptions, device: torch.device
) -> str:
    dtype = "bfloat16" if quantize and info.dtype == "float32" else info.dtype
    interpreted = machine.backend == "triton" and device.type == "cpu"
    return "float32" if interpreted and dtype == "bfloat16" else dtype  # it has no bfloat16
