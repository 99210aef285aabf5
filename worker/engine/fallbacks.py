"""Why an engine is slower than its options ask for: a warning, or with --no-fallback a refusal."""

import torch

from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.interface import Kernel, KernelSpec
from batchmill.kernels.select import Fallback, backend_fallback, device_fallback
from batchmill.worker.engine.settings import FallbackRefused, MachineOptions


def machine_fallbacks(machine: MachineOptions, device: torch.device) -> list[Fallback]:
    """The fallbacks that any model would meet on this device."""
    found = [
        device_fallback(machine.device, machine.backend),
        backend_fallback(machine.backend, device),
    ]
    return [fallback for fallback in found if fallback]


def kernel_fallbacks(backend: CheckedBackend) -> list[Fallback]:
    """One fallback that names every kernel that has failed so far, or none."""
    failed = [f"'{verdict.kernel}' ({verdict.reason})" for verdict in backend.failures]
    if not failed:
        return []
    noun = "kernel" if len(failed) == 1 else "kernels"
    return [Fallback(f"The {backend.name} {noun} {', '.join(failed)} failed the start-up check")]


def refuse(fallbacks: list[Fallback]) -> None:
    if fallbacks:
        cause, substitute, advice = fallbacks[0]
        raise FallbackRefused(f"{cause}, and --no-fallback forbids {substitute}. {advice}".strip())


class StrictBackend(CheckedBackend):
    """Refuses the model at the first kernel that fails, before the other layers are loaded."""

    _CONSEQUENCE = "The model is refused."

    def make(self, spec: KernelSpec[Kernel]) -> Kernel:
        kernel = super().make(spec)
        refuse(kernel_fallbacks(self))
        return kernel
