"""Paged attention. `native/cache.c` has the cache's layout."""

import mmap
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import as_array, new, norm_arguments
from batchmill.kernels.host import HUGE_PAGE
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec


class CpuAttention:
    def __init__(self, native: ModuleType, spec: AttentionSpec, narrow: bool) -> None:
        shape = spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, narrow, spec.scale
        self._attend = native.attend
        self._block_words = native.block_words(shape)
        self._width = spec.heads * spec.head_dim
        self._layer = (
            shape,
            as_array(spec.rotary, torch.float32),
            *norm_arguments(spec.query_norm),
            *norm_arguments(spec.key_norm),
        )

    def new_cache(self, blocks: int) -> Tensor:
        """Pages of its own, which take up memory only once they are written."""
        words = blocks * self._block_words
        size = 4 * words + -4 * words % HUGE_PAGE  # Linux aligns whole huge pages
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.int32, count=words).view(blocks, -1)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        rows = qkv.numpy()
        output, results = new(torch.float32, len(rows), self._width)
        places = batch.positions.numpy(), batch.sequence_of_row.numpy(), batch.block_tables.numpy()
        self._attend(*self._layer, rows, *places, cache.numpy(), results)
        return output
