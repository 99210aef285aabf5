"""Keeping a model's load within the machine's memory."""

import ctypes

from batchmill.kernels.host import free_memory
from batchmill.worker.errors import ModelUnavailable

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone


def check_fits(weight_bytes: int) -> None:
    """Running out instead would get the process killed, and in a container its neighbours too."""
    if weight_bytes > (free := free_memory()):
        raise ModelUnavailable(
            f"The model's weights need at least {weight_bytes >> 20} MB, and this worker has "
            f"{free >> 20} MB free. Use a larger worker, or --quantize."
        )


def release_freed() -> None:
    """Freed copies leave holes among the packed weights, which glibc would otherwise keep."""
    if _malloc_trim:
        _malloc_trim(0)
