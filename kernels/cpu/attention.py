"""Paged attention. `native/cache.c` has the cache's layout."""

from enum import IntEnum
from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import as_array, new, norm_arguments, rotation_argument, untouched
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec

Precision = IntEnum("Precision", "FLOAT32 INT16 INT8", start=0)


class CpuAttention:
    def __init__(self, native: ModuleType, spec: AttentionSpec, narrow: bool) -> None:
        sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0
        pairs = 0 if spec.rotary is None else spec.rotary.shape[1] // 2
        unquantized = Precision.INT16 if narrow else Precision.FLOAT32
        precision = Precision.INT8 if spec.int8_cache else unquantized
        shape = *sizes, precision, spec.reads_only, spec.scale, pairs, spec.pair_distance
        self._attend = native.attend
        self._block_words = native.block_words(shape)
        self._width = spec.heads * spec.head_dim
        self._layer = (
            shape,
            as_array(spec.rotary, torch.float32),
            rotation_argument(spec.hadamard_width),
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
