"""Paged attention. `native/cache.c` has the cache's layout."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import as_array, new, norm_arguments, untouched
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec


class CpuAttention:
    def __init__(self, native: ModuleType, spec: AttentionSpec, narrow: bool) -> None:
        sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0
        pairs = 0 if spec.rotary is None else spec.rotary.shape[1] // 2
        shape = *sizes, narrow, spec.reads_only, spec.scale, pairs, spec.pair_distance
        self._attend = native.attend
        self._block_words = native.block_words(shape)
        self._width = spec.heads * spec.head_dim
        self._layer = (
            shape,
            as_array(spec.rotary, torch.float32),
            as_array(spec.sinks, torch.float32),
            *norm_arguments(spec.query_norm),
            *norm_arguments(spec.key_norm),
            *norm_arguments(spec.value_norm),
        )

    def new_cache(self, blocks: int) -> Tensor:
        return untouched(torch.int32, blocks, self._block_words)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        rows = qkv.numpy()
        output, results = new(torch.float32, len(rows), self._width)
        places = batch.positions.numpy(), batch.sequence_of_row.numpy(), batch.block_tables.numpy()
        self._attend(*self._layer, rows, *places, cache.numpy(), results)
        return output
