"""Routing tokens to experts, and summing the experts' outputs."""

import torch
from torch import Tensor

from batchmill.kernels.reference.rows import by_tiles


class ReferenceRouter:
    def __init__(self, slots: int, renormalize: bool) -> None:
        self._slots = slots
        self._renormalize = renormalize

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, : self._slots]
        shares = by_tiles(lambda tile: tile.softmax(1), logits).gather(1, experts)
        if self._renormalize:
            shares = by_tiles(lambda tile: tile / tile.sum(1, keepdim=True), shares)
        finite = logits.isfinite().all(1, keepdim=True)
        return experts.int().contiguous(), shares.where(finite, torch.nan)

    def add_to(self, residual: Tensor, outputs: Tensor, shares: Tensor, scale: float = 1.0) -> None:
        by_slot = outputs.float().view(len(residual), self._slots, -1)
        total = torch.zeros_like(residual)
        for slot in range(self._slots):
            total += by_slot[:, slot] * shares[:, slot, None]
        residual += total * scale
