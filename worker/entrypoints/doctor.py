"""The worker's half of `batchmill doctor`: checks the kernels, and prints the result as JSON."""

import json
import logging
import math
import sys
from typing import Any

import torch

from batchmill.kernels import host
from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.ops.sampler import SamplerSpec
from batchmill.kernels.select import choose_device, device_name, make_backend
from batchmill.worker import sources
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.rank_startup import LoadedRank, ReadyDevice, group_for
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.loader.load import load_encoder
from batchmill.worker.models.config import read_config
from batchmill.worker.models.encoders import Encoder
from batchmill.worker.tokenizing.tokenizer import load_tokenizer


def check_every_kernel(machine: MachineOptions, dtype: str | None) -> CheckedBackend:
    dtype = dtype or ("float16" if machine.backend == "triton" else "bfloat16")
    device = choose_device(machine.device)
    backend = CheckedBackend(make_backend(machine.backend, device, getattr(torch, dtype)))
    backend.make_examples()
    return backend


def check_model(
    name: str,
    machine: MachineOptions,
    quantize: str | None,
    dtype: str | None,
    base: str | None = None,
    kv_dtype: str | None = None,
) -> CheckedBackend:
    folder = sources.fetch(name, sources.pin_with_base(name, base))
    load = Load(folder, machine, quantize, dtype, kv_dtype)
    if isinstance(read_config(folder).network, Encoder):
        backend = ReadyDevice(load, choose_device(machine.device), make_backend).backend
        load_encoder(folder, backend, quantize)
        return backend
    loaded = LoadedRank(load, group_for(machine, 0), make_backend)
    width = loaded.model.info.vocab_size
    loaded.backend.make(SamplerSpec(min(load_tokenizer(folder).size, width), width))
    return loaded.backend


def describe(backend: CheckedBackend) -> dict[str, Any]:
    return {
        "device": device_name(backend.device),
        "backend": backend.name,
        "isa": backend.isa,
        "dtype": str(backend.dtype).removeprefix("torch."),
        "cores": host.usable_cores(),
        "free_memory_mb": host.free_memory() >> 20,
        "check_seconds": round(backend.seconds, 3),
        "fallbacks": backend.fallbacks,
        "kernels": [
            verdict._asdict()
            | {"error": verdict.error if math.isfinite(verdict.error) else None}
            | {"ok": verdict.passed}
            for verdict in backend.verdicts.values()
        ],
    }


def main() -> None:
    logging.basicConfig(format="%(message)s")
    options = json.loads(sys.argv[1])
    machine, model, dtype = MachineOptions(**options["machine"]), options["model"], options["dtype"]
    try:
        if model:
            quantize, base, kv_dtype = options["quantize"], options["base"], options["kv_dtype"]
            findings = describe(check_model(model, machine, quantize, dtype, base, kv_dtype))
        else:
            findings = describe(check_every_kernel(machine, dtype))
    except (ModelError, ModelUnavailable, UnusableDevice) as error:
        findings = {"problem": str(error)}
    print(json.dumps(findings))


if __name__ == "__main__":
    main()
