"""From a model's folder and the machine options to an engine that is ready for work."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.sampler import SamplerSpec, SamplingKernel
from batchmill.kernels.select import choose_device, device_name, make_backend
from batchmill.worker.engine.distributed.followers import Followers
from batchmill.worker.engine.encoder_engine import EncoderEngine
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.executor import Executor
from batchmill.worker.engine.ipc.child import ENGINE_COMMAND
from batchmill.worker.engine.ipc.messages import Load, Loaded
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner.cache_size import MB
from batchmill.worker.engine.rank_startup import BackendFactory, LoadedRank, ReadyDevice, group_for
from batchmill.worker.engine.sampling.sampler import Sampler
from batchmill.worker.engine.scheduling.scheduler import Scheduler
from batchmill.worker.engine.settings import Environment, MachineOptions
from batchmill.worker.loader.load import load_encoder
from batchmill.worker.models.config import read_config
from batchmill.worker.models.split import check_split
from batchmill.worker.tokenizing.tokenizer import load_tokenizer

# NumPy makes the rotary table, Jinja the prompts of chats, and llguidance the masks of formats.
_DECIDE_ANSWERS = ("batchmill", "torch", "tokenizers", "numpy", "jinja2", "llguidance")

log = logging.getLogger(__name__)


def start_engine(
    folder: Path,
    machine: MachineOptions,
    quantize: str | None = None,
    dtype: str | None = None,
    backend_factory: BackendFactory = make_backend,
    follower_command: Sequence[str] = ENGINE_COMMAND,
    kv_dtype: str | None = None,
    on_cache: Callable[[KvCache], object] = lambda _: None,
) -> tuple[Engine, Environment]:
    """With tensor parallelism this process becomes the first rank, and ends when another does."""
    load = Load(folder, machine, quantize, dtype, kv_dtype)
    config = read_config(folder)
    check_split(config.decoder, machine.tensor_parallel)
    tokenizer = load_tokenizer(folder)
    group = group_for(machine, 0)
    device = group.device

    def make_sampler(backend: Backend) -> SamplingKernel:
        return backend.make(SamplerSpec(min(tokenizer.size, config.vocab_size), config.vocab_size))

    followers = Followers(group, load, follower_command) if group.rank.count > 1 else None
    # With --no-fallback, a wrong sampler is refused before the weights load.
    loaded = LoadedRank(load, group, backend_factory, make_sampler if machine.no_fallback else None)
    model, backend = loaded.model, loaded.backend
    sampler = make_sampler(backend)
    others = followers.join() if followers else []
    runner = loaded.make_model_runner()
    on_cache(runner.cache)
    cache = CacheManager(runner.cache.sizes)
    log.info("The KV cache holds %d tokens in %.0f MB.", cache.capacity, runner.cache.nbytes / MB)
    if cache.slots:
        log.info("It has recurrent state for %d sequences at once.", cache.slots.max_sequences)

    executor = Executor(
        partial(followers.forward, runner) if followers else runner,
        Sampler(model.logits, sampler, config.vocab_size, device, tokenizer.size),
        device,
        model.pooler,
    )
    scheduler = Scheduler(cache, loaded.token_budget, loaded.max_sequences)
    overlap = device.type == "cuda" if machine.overlap is None else machine.overlap
    engine = Engine(scheduler, executor, model.info, tokenizer, overlap)
    return engine, _environment(load, loaded, model.quantization, others)


def start_encoder(
    load: Load, backend_factory: BackendFactory = make_backend
) -> tuple[EncoderEngine, Environment]:
    """An encoder is small, so it takes one device even with --tensor-parallel."""
    load = load._replace(machine=replace(load.machine, tensor_parallel=1))
    device = ReadyDevice(load, choose_device(load.machine.device), backend_factory)
    model = load_encoder(load.folder, device.backend, load.quantize)
    engine = EncoderEngine(model, device.token_budget, device.max_sequences)
    return engine, _environment(load, device, model.quantization)


def _environment(
    load: Load, first: ReadyDevice, quantization: str | None, others: Sequence[Loaded] = ()
) -> Environment:
    backend = first.backend
    ranks = [Loaded(backend.fallbacks, first.warnings), *others]
    return Environment(
        first.dtype,
        quantization,
        device_name(backend.device),
        backend.isa,
        backend.name,
        list(dict.fromkeys(kernel for rank in ranks for kernel in rank.fallbacks)),
        load.machine.tensor_parallel,
        _versions(backend),
        list(dict.fromkeys(warning for rank in ranks for warning in rank.warnings)),
        load.kv_dtype,
    )


def _versions(backend: Backend) -> dict[str, str]:
    versions = {}
    for package in (*_DECIDE_ANSWERS, "triton") if backend.name == "triton" else _DECIDE_ANSWERS:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # a bare GPU host lacks some, and none is imported
            versions[package] = "unknown"
    return versions
