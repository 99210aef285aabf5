"""Choosing a device and a back end for this machine."""

import logging
import os

import torch

from batchmill.kernels.interface import Backend, UnusableDevice
from batchmill.kernels.reference import ReferenceBackend

BACKENDS = ("auto", "triton", "cpu", "reference")
_OLDEST_TRITON_GPU = (8, 0)  # on older cards Triton's matrix product can return zeros

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UnusableDevice(f"Unknown device {name!r}; choose auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise UnusableDevice(f"Device {name} is not there: {torch.cuda.device_count()} GPUs found.")
    return torch.device("cuda", int(index or 0))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def make_backend(
    name: str, device: torch.device, dtype: torch.dtype, threads: int | None = None
) -> Backend:
    """The named back end, or the reference, with a warning, where that one cannot be used."""
    if name not in BACKENDS:
        raise UnusableDevice(f"Unknown back end {name!r}; choose one of {', '.join(BACKENDS)}.")
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "triton"
    if name == "cpu":
        return _cpu_backend(device, dtype, threads)
    if name == "triton":
        return _triton_backend(device, dtype)
    return ReferenceBackend(device, dtype)


def _cpu_backend(device: torch.device, dtype: torch.dtype, threads: int | None) -> Backend:
    if device.type != "cpu":
        raise UnusableDevice(f"The cpu back end cannot run on {device}; add --device cpu.")
    try:
        from batchmill.kernels.cpu import CpuBackend
    except ImportError:
        log.warning(
            "The C kernels are not built, so the slow reference path runs. "
            "Install a C compiler, then install Batchmill again."
        )
        return ReferenceBackend(device, dtype)
    return CpuBackend(dtype, threads)


def _triton_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    elif (capability := torch.cuda.get_device_capability(device)) < _OLDEST_TRITON_GPU:
        log.warning(
            "This GPU has compute capability %d.%d and Triton needs 8.0, "
            "so the slow reference kernels run.",
            *capability,
        )
        return ReferenceBackend(device, dtype)
    from batchmill.kernels.gpu import TritonBackend

    return TritonBackend(device, dtype)
