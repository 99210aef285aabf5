"""From a model's folder and the machine options to an engine that is ready for work."""

import logging
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from batchmill.kernels import host
from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.interface import BLOCK_TOKENS, Backend
from batchmill.kernels.select import choose_device, device_name, make_backend
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.scheduler import Scheduler
from batchmill.worker.engine.settings import Environment, Machine
from batchmill.worker.models.config import ModelConfig, read_config
from batchmill.worker.models.errors import ModelUnavailable
from batchmill.worker.models.load import load_model
from batchmill.worker.models.model import Model
from batchmill.worker.models.tokenizer import load_tokenizer

BackendFactory = Callable[[str, torch.device, torch.dtype, int | None], Backend]

_MB = 1 << 20
_TOKEN_BUDGET = {"cpu": 768, "cuda": 8192}
_MAX_SEQUENCES = {"cpu": 256, "cuda": 512}
_CPU_CACHE_TOKENS = 65536  # a larger batch would be no faster on a CPU

log = logging.getLogger(__name__)


def start_engine(
    folder: Path,
    machine: Machine,
    quantize: str | None = None,
    dtype: str | None = None,
    backend_factory: BackendFactory = make_backend,
) -> tuple[Engine, Environment]:
    config = read_config(folder)
    tokenizer = load_tokenizer(folder)
    device = choose_device(machine.device)
    dtype = dtype or _default_dtype(config, quantize, machine, device)
    backend = CheckedBackend(
        backend_factory(machine.backend, device, getattr(torch, dtype), machine.threads)
    )
    model = load_model(folder, backend, quantize)
    sampler = backend.sampler(min(tokenizer.size, config.vocab_size))

    blocks = _cache_blocks(model, machine, device)
    megabytes = blocks * model.block_bytes / _MB
    log.info("The KV cache holds %d tokens in %.0f MB.", blocks * BLOCK_TOKENS, megabytes)
    budget = machine.max_batch_tokens or _TOKEN_BUDGET[device.type]
    scheduler = Scheduler(blocks, budget, min(budget, _MAX_SEQUENCES[device.type]))
    engine = Engine(scheduler, Executor(model, sampler, blocks, device), config, tokenizer)
    return engine, Environment(
        dtype,
        model.quantization,
        device_name(device),
        backend.isa,
        backend.name,
        backend.fallbacks,
        machine.tensor_parallel,
        _versions(backend),
    )


def _default_dtype(
    config: ModelConfig, quantize: str | None, machine: Machine, device: torch.device
) -> str:
    dtype = "bfloat16" if quantize and config.dtype == "float32" else config.dtype
    interpreted = machine.backend == "triton" and device.type == "cpu"
    return "float32" if interpreted and dtype == "bfloat16" else dtype  # it has no bfloat16


def _cache_blocks(model: Model, machine: Machine, device: torch.device) -> int:
    free = host.free_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
    if machine.kv_cache_mb is not None:
        size = machine.kv_cache_mb * _MB
    elif device.type == "cpu":
        useful_blocks = max(_CPU_CACHE_TOKENS, model.config.context_length) // BLOCK_TOKENS + 1
        size = min(free // 2, useful_blocks * model.block_bytes)
    else:
        size = int(free * 0.8)
    if not model.block_bytes <= size <= free:
        raise ModelUnavailable(
            f"A KV cache of {size // _MB} MB will not do: one block takes "
            f"{model.block_bytes / _MB:.1f} MB, and {free // _MB} MB are free beside the weights. "
            "Change --kv-cache-mb, or use a larger worker."
        )
    return size // model.block_bytes


def _versions(backend: Backend) -> dict[str, str]:
    versions = {}
    for package in ["batchmill", "torch", "tokenizers", *["triton"] * (backend.name == "triton")]:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # run from a checkout that is not installed
            versions[package] = "unknown"
    return versions
