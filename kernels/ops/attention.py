"""Paged attention. The reference takes one query token at a time."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from batchmill.kernels import hadamard
from batchmill.kernels.interface import BLOCK_TOKENS, KernelSpec, labelled
from batchmill.kernels.ops.rows import Norm, by_tiles, rms_norm

_SCALE_BYTES = 4


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where the T rows of a step belong, among its S sequences. All int32, on the device.

    A sequence's rows are adjacent, at consecutive positions. Sequences that share leading blocks
    should be adjacent too: a kernel may then read those blocks once for all of them. No sequence
    shares a block that the step writes.

    Padding comes last. A padding row has position -1: it writes nothing and its output is zeros.
    A padding sequence has no rows.

    With a window, a table may name any block for the tokens before the first WINDOW_TILE (counted
    from position 0) that the sequence's rows see.
    """

    positions: Tensor  # [T]
    sequence_of_row: Tensor  # [T]; 0 for padding
    first_rows: Tensor  # [S + 1]: sequence s owns rows first_rows[s] to first_rows[s + 1]
    block_tables: Tensor  # [S, B]: position p lies in block block_tables[s, p // BLOCK_TOKENS]

    @cached_property
    def plans(self) -> dict[Hashable, Any]:
        """What kernels work out once for all the layers. So each step needs a new object."""
        return {}


class Attention(Protocol):
    def new_cache(self, blocks: int) -> Tensor:
        """This layer's keys and values: int8 if the spec says so, or else at least as precise as
        the run's dtype. Its first axis is the block; its type and layout are the kernel's own."""

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        """Norm and rotate, store the keys and values, and attend from the cache.

        [T, qkv_width] -> [T, heads * head_dim]. `qkv` may be overwritten.
        Slots past a sequence's last position may hold anything, NaN included.
        """


@dataclass(frozen=True, eq=False)
class AttentionSpec(KernelSpec[Attention]):
    """One layer's attention. Query head i reads KV head i // (heads / kv_heads)."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # float32 [positions, 2 * P] on the back end's device, shared by the layers: the cosines, then
    # the sines, by which RoPE turns the pairs (j, j + pair_distance) for j < P. None: no RoPE.
    rotary: Tensor | None
    window: int | None = None  # position i sees j when i - window < j <= i
    query_norm: Norm | None = None  # for each head, before RoPE
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    rotary_dim: int | None = None  # the first dimensions, whose halves are paired; None: all
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value
    reads_only: bool = False  # the input is queries alone; another layer has filled the cache
    # The cache holds int8, with a scale for each token and head. Keys are rotated before they are
    # rounded, and queries with them, in blocks of `hadamard_width`. At any dtype, a
    # kernel may then round queries and the softmax's weights to 8 bits too, and rotate the values.
    int8_cache: bool = False

    @property
    def pair_distance(self) -> int:
        return (self.rotary_dim or self.head_dim) // 2

    @property
    def hadamard_width(self) -> int:
        return hadamard.widest(self.head_dim) if self.int8_cache else 1

    @property
    def qkv_width(self) -> int:
        return (self.heads + (0 if self.reads_only else 2 * self.kv_heads)) * self.head_dim

    def label(self) -> str:
        return labelled(
            f"attention {self.heads}/{self.kv_heads}x{self.head_dim}",
            window=self.window,
            norm=self.query_norm,
            sinks=self.sinks is not None,
            reads_only=self.reads_only,
            int8_cache=self.int8_cache,
        )

    def reference(self, device: torch.device, dtype: torch.dtype) -> Attention:
        return ReferenceAttention(self, device, dtype)


class ReferenceAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = spec
        self._device = device
        self._dtype = torch.int8 if spec.int8_cache else dtype
        self._hadamard_width = spec.hadamard_width

    def new_cache(self, blocks: int) -> Tensor:
        width = self._spec.head_dim + (_SCALE_BYTES if self._spec.int8_cache else 0)
        shape = (blocks, BLOCK_TOKENS, 2, self._spec.kv_heads, width)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        spec = self._spec
        positions = batch.positions[batch.positions >= 0].long()
        heads = qkv.float().view(len(qkv), -1, spec.head_dim)[: len(positions)]
        queries = self._rotate(_normed(heads[:, : spec.heads], spec.query_norm), positions)
        queries = hadamard.rotate(queries, self._hadamard_width)
        tables = batch.block_tables[batch.sequence_of_row[: len(positions)]].long()
        if not spec.reads_only:
            keys, values = heads[:, spec.heads :].chunk(2, dim=1)
            keys = self._rotate(_normed(keys, spec.key_norm), positions)
            keys = hadamard.rotate(keys, self._hadamard_width)
            both = torch.stack([keys, _normed(values, spec.value_norm)], 1)
            blocks = tables.gather(1, positions[:, None] // BLOCK_TOKENS)[:, 0]
            stored = _to_int8(both) if spec.int8_cache else both.to(cache.dtype)
            cache[blocks, positions % BLOCK_TOKENS] = stored

        output = torch.zeros(len(qkv), spec.heads * spec.head_dim, device=qkv.device)
        for row, position in enumerate(positions.tolist()):
            first = max(0, position + 1 - spec.window) if spec.window else 0
            seen = torch.arange(first, position + 1, device=qkv.device)
            stored = cache[tables[row, seen // BLOCK_TOKENS], seen % BLOCK_TOKENS]
            history = _from_int8(stored) if spec.int8_cache else stored.float()
            output[row] = self._attend(queries[row].clone(), history)
        return output

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        if self._spec.rotary is None:
            return x
        cos, sin = self._spec.rotary[positions, None].chunk(2, dim=-1)
        pairs, distance, turned = cos.shape[-1], self._spec.pair_distance, x.clone()
        first, second = x[..., :pairs], x[..., distance : distance + pairs]
        turned[..., :pairs] = first * cos - second * sin
        turned[..., distance : distance + pairs] = second * cos + first * sin
        return turned

    def _attend(self, query: Tensor, history: Tensor) -> Tensor:
        """query: [heads, head_dim].  history: [positions, 2, kv_heads, head_dim]."""
        keys, values = history.permute(1, 2, 0, 3)
        grouped = query.view(self._spec.kv_heads, -1, self._spec.head_dim)
        scores = grouped @ keys.transpose(1, 2) * self._spec.scale
        if (sinks := self._spec.sinks) is not None:
            scores = torch.cat([scores, sinks.to(scores).view(len(scores), -1, 1)], dim=-1)
        return torch.matmul(scores.softmax(-1)[..., : len(history)], values).flatten()


def _to_int8(heads: Tensor) -> Tensor:
    """Each head's float32 scale, as bytes, and then its integers. A fault stays in the scale."""
    scales = heads.abs().amax(-1, keepdim=True) / 127
    integers = (heads / scales).nan_to_num().round().clamp(-127, 127).to(torch.int8)
    return torch.cat([scales.view(torch.int8), integers], dim=-1)


def _from_int8(stored: Tensor) -> Tensor:
    scales = stored[..., :_SCALE_BYTES].clone(memory_format=torch.contiguous_format)
    return stored[..., _SCALE_BYTES:] * scales.view(torch.float32)


def _normed(heads: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return heads
    return by_tiles(lambda tile: rms_norm(tile, norm), heads.flatten(0, 1)).view(heads.shape)
