"""Tensors as the NumPy views that native calls take, and can check."""

import mmap
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from batchmill.kernels import hadamard
from batchmill.kernels.host import HUGE_PAGE
from batchmill.kernels.ops.rows import LayerNorm, Norm

Array = NDArray[Any]


def as_array(tensor: Tensor | None, dtype: torch.dtype) -> Array | None:
    return None if tensor is None else tensor.to(dtype).contiguous().numpy()


def norm_arguments(norm: Norm | LayerNorm | None) -> tuple[Array | None, float]:
    return (as_array(norm.weight, torch.float32), norm.eps) if norm else (None, 0.0)


def rotation_argument(width: int) -> Array | None:
    return hadamard.factors(width).numpy() if width > 1 else None


def new(dtype: torch.dtype, *shape: int) -> tuple[Tensor, Array]:
    """An empty tensor and its view. Unlike NumPy's, its memory starts on a cache line."""
    tensor = torch.empty(shape, dtype=dtype)
    return tensor, tensor.numpy()


def untouched(dtype: torch.dtype, rows: int, width: int) -> Tensor:
    """A matrix on pages of its own, which take up memory only once they are written."""
    size = rows * width * dtype.itemsize
    size += -size % HUGE_PAGE  # Linux aligns whole huge pages
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype, count=rows * width).view(rows, width)
