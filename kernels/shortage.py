"""Telling a shortage of memory from a fault."""

import errno
import re

import torch

# torch's CPU allocator, the CUDA driver and Triton all raise a plain RuntimeError.
_SHORTAGE = re.compile(r"out of memory|can't allocate memory|not enough memory|std::bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_SHORTAGE.search(str(error)))
