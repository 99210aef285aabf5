"""Why an engine is slower than its options ask for: a warning, or with --no-fallback a refusal."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch

from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.select import Fallback, backend_fallback, device_fallback
from batchmill.worker.engine.settings import FallbackRefused, MachineOptions

P = ParamSpec("P")
T = TypeVar("T")


def machine_fallbacks(machine: MachineOptions, device: torch.device) -> list[Fallback]:
    """The fallbacks that any model would meet on this device."""
    found = [
        device_fallback(machine.device, machine.backend),
        backend_fallback(machine.backend, device),
    ]
    return [fallback for fallback in found if fallback]


def kernel_fallbacks(backend: CheckedBackend) -> list[Fallback]:
    """One fallback that names every kernel that has failed so far, or none."""
    failed = [f"'{kernel}' ({backend.verdicts[kernel].reason})" for kernel in backend.fallbacks]
    if not failed:
        return []
    noun = "kernel" if len(failed) == 1 else "kernels"
    return [Fallback(f"The {backend.name} {noun} {', '.join(failed)} failed the start-up check")]


def refuse(fallbacks: list[Fallback]) -> None:
    if fallbacks:
        cause, substitute, advice = fallbacks[0]
        raise FallbackRefused(f"{cause}, and --no-fallback forbids {substitute}. {advice}".strip())


def _strict(
    make_kernel: Callable[Concatenate[CheckedBackend, P], T],
) -> Callable[Concatenate[CheckedBackend, P], T]:
    def make_or_refuse(backend: CheckedBackend, /, *args: P.args, **kwargs: P.kwargs) -> T:
        kernel = make_kernel(backend, *args, **kwargs)
        refuse(kernel_fallbacks(backend))
        return kernel

    return make_or_refuse


class StrictBackend(CheckedBackend):
    """It refuses at the first kernel that fails, so that the other layers are never loaded."""

    _CONSEQUENCE = "The model is refused."

    linear = _strict(CheckedBackend.linear)
    grouped_linear = _strict(CheckedBackend.grouped_linear)
    mixer = _strict(CheckedBackend.mixer)
    rms_norm = _strict(CheckedBackend.rms_norm)
    gated_activation = _strict(CheckedBackend.gated_activation)
    attention = _strict(CheckedBackend.attention)
    sampler = _strict(CheckedBackend.sampler)
