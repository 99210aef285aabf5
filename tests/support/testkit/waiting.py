"""Makes it an error for the host to wait for the device while it launches a step."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchmill import kernels

_KERNELS = Path(kernels.__file__).parent
_READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose"),
    *("__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("argwhere", "bincount", "masked_select", "nonzero", "unique"),  # values decide their shape
}


def forbid_waiting(engine, device):
    guard = _cuda_may_not_synchronize if device.type == "cuda" else _ValuesMayNotBeRead

    def guarded(launch):
        def run(*arguments):
            with guard():
                return launch(*arguments)

        return run

    executor = engine.executor
    executor.forward, executor.sample = guarded(executor.forward), guarded(executor.sample)


@contextmanager
def _cuda_may_not_synchronize():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class _ValuesMayNotBeRead(TorchFunctionMode):
    """Refuses on a CPU the calls that would wait on a GPU. The kernels are exempt, since a GPU has
    its own, and those are launched on meta tensors by the compile tests."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        is_masking = name == "__getitem__" and _holds_mask(arguments[1])
        if (name in _READS or is_masking) and not _is_in_a_kernel():
            raise RuntimeError(f"{name} would be a synchronizing CUDA operation")
        return function(*arguments, **options or {})


def _holds_mask(index):
    parts = index if isinstance(index, tuple) else [index]
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


def _is_in_a_kernel():
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return any(file.is_relative_to(_KERNELS) for file in files)
