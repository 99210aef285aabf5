"""Paged attention, one query token at a time."""

import torch
from torch import Tensor

from batchmill.kernels.interface import BLOCK_TOKENS, AttentionMetadata, AttentionSpec, Norm
from batchmill.kernels.reference.rows import by_tiles, rms_norm


class ReferenceAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = spec
        self._device = device
        self._dtype = dtype

    def new_cache(self, blocks: int) -> Tensor:
        shape = (blocks, BLOCK_TOKENS, 2, self._spec.kv_heads, self._spec.head_dim)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def __call__(self, qkv: Tensor, batch: AttentionMetadata, cache: Tensor) -> Tensor:
        spec = self._spec
        positions = batch.positions[batch.positions >= 0].long()
        heads = qkv.float().view(len(qkv), -1, spec.head_dim)[: len(positions)]
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        queries = self._rotate(queries, spec.query_norm, positions)
        keys = self._rotate(keys, spec.key_norm, positions)

        tables = batch.block_tables[batch.sequence_of_row[: len(positions)]].long()
        blocks = tables.gather(1, positions[:, None] // BLOCK_TOKENS)[:, 0]
        cache[blocks, positions % BLOCK_TOKENS] = torch.stack([keys, values], 1).to(cache.dtype)

        output = torch.zeros(len(qkv), spec.heads * spec.head_dim, device=qkv.device)
        for row, position in enumerate(positions.tolist()):
            first = max(0, position + 1 - spec.window) if spec.window else 0
            seen = torch.arange(first, position + 1, device=qkv.device)
            history = cache[tables[row, seen // BLOCK_TOKENS], seen % BLOCK_TOKENS].float()
            output[row] = self._attend(queries[row].clone(), history)
        return output

    def _rotate(self, x: Tensor, norm: Norm | None, positions: Tensor) -> Tensor:
        if norm:
            x = by_tiles(lambda tile: rms_norm(tile, norm), x.flatten(0, 1)).view(x.shape)
        cos, sin = self._spec.rotary[positions, None].chunk(2, dim=-1)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _attend(self, query: Tensor, history: Tensor) -> Tensor:
        """query: [heads, head_dim].  history: [positions, 2, kv_heads, head_dim]."""
        keys, values = history.permute(1, 2, 0, 3)
        grouped = query.view(self._spec.kv_heads, -1, self._spec.head_dim)
        scores = grouped @ keys.transpose(1, 2) * self._spec.scale
        return torch.matmul(scores.softmax(-1), values).flatten()
