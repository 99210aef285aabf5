"""Choosing a device and a back end for this machine."""

import logging
import os
from importlib import import_module
from typing import NamedTuple

import torch

from batchmill.kernels import nvidia
from batchmill.kernels.interface import Backend, UnusableDevice
from batchmill.kernels.reference import ReferenceBackend

BACKENDS = ("auto", "triton", "cpu", "reference")
_OLDEST_TRITON_GPU = (8, 0)  # on older cards Triton's matrix product can return zeros

log = logging.getLogger(__name__)


class Fallback(NamedTuple):
    """Something slow that stands in for what the user asked for."""

    cause: str  # a clause, with no full stop
    substitute: str = "the slow reference kernels"
    advice: str = ""

    @property
    def warning(self) -> str:
        return f"{self.cause}, so the engine falls back to {self.substitute}. {self.advice}".strip()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UnusableDevice(f"Unknown device {name!r}; choose auto, cpu, cuda or cuda:N.")
    if problem := _gpu_problem():  # torch counts GPUs even when their driver is too old for it
        raise UnusableDevice(f"Device {name} is not there. {problem}.")
    if int(index or 0) >= torch.cuda.device_count():
        raise UnusableDevice(f"Device {name} is not there: {torch.cuda.device_count()} GPUs found.")
    return torch.device("cuda", int(index or 0))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def device_fallback(name: str, backend: str) -> Fallback | None:
    """Whether `auto` means the CPU although there is a GPU. The cpu back end asks for the CPU."""
    if name != "auto" or backend == "cpu" or not (problem := _gpu_problem()):
        return None
    return Fallback(problem, "the CPU", "Make the GPU usable, or ask for --device cpu.")


def backend_fallback(name: str, device: torch.device) -> Fallback | None:
    """Whether the reference has to replace the whole of the named back end."""
    name = _resolve(name, device)
    if name == "cpu" and device.type == "cpu":
        try:
            import_module("batchmill.kernels.cpu")
        except ImportError:
            advice = "Install a C compiler, then install Batchmill again."
            return Fallback("The C kernels are not built", advice=advice)
    if name == "triton" and device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < _OLDEST_TRITON_GPU:
            return Fallback(f"{device} has compute capability {major}.{minor} but Triton needs 8.0")
    return None


def make_backend(
    name: str, device: torch.device, dtype: torch.dtype, threads: int | None = None
) -> Backend:
    """The named back end, or the reference, with a warning, where that one cannot be used."""
    if name not in BACKENDS:
        raise UnusableDevice(f"Unknown back end {name!r}; choose one of {', '.join(BACKENDS)}.")
    name = _resolve(name, device)
    if fallback := backend_fallback(name, device):
        log.warning("%s", fallback.warning)
    elif name == "cpu":
        if device.type != "cpu":
            raise UnusableDevice(f"The cpu back end cannot run on {device}; add --device cpu.")
        from batchmill.kernels.cpu import CpuBackend

        return CpuBackend(dtype, threads)
    elif name == "triton":
        if device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
        from batchmill.kernels.gpu import TritonBackend

        return TritonBackend(device, dtype)
    return ReferenceBackend(device, dtype)


def _resolve(backend: str, device: torch.device) -> str:
    if backend != "auto":
        return backend
    return "cpu" if device.type == "cpu" else "triton"


def _gpu_problem() -> str | None:
    """Why torch cannot use the GPU that this machine seems to have."""
    if torch.cuda.is_available() or not (sign := nvidia.sign_of_gpu()):
        return None
    why = "it is built without CUDA"
    if torch.version.cuda:
        why = f"it is built for CUDA {torch.version.cuda}"
        try:
            torch.cuda.init()
        except Exception as error:  # only its first sentence is about this machine
            why += ": " + str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"This machine has an NVIDIA GPU ({sign}) that torch cannot use ({why})"
