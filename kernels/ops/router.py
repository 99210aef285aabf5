"""Routing tokens to experts, and summing the experts' outputs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import KernelSpec, labelled
from batchmill.kernels.ops.rows import by_tiles


class Router(Protocol):
    """Chooses experts for each token, and sums what they return."""

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """float32 [T, E] -> the S likeliest experts, int32 [T, S], and their float32 weights.

        The best comes first, and the lower id wins a tie. A row that is not finite gets valid
        ids and NaN weights.
        """

    def add_to(
        self, residual: Tensor, outputs: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        """residual[t] += scale * Σ weights[t, s] * outputs[t * S + s], summed in slot order."""


@dataclass(frozen=True)
class RouterSpec(KernelSpec[Router]):
    """The routing weights are a softmax over all the experts."""

    experts: int
    slots: int  # the experts that each token goes to
    renormalize: bool  # make the chosen experts' weights sum to 1
    width: int | None  # of the residual stream; None if `add_to` is not used

    def label(self) -> str:
        name = labelled(f"mixer {self.slots} of {self.experts}", renormalized=self.renormalize)
        return name if self.width is None else f"{name} width {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> Router:
        return ReferenceRouter(self.slots, self.renormalize)


class ReferenceRouter:
    def __init__(self, slots: int, renormalize: bool) -> None:
        self._slots = slots
        self._renormalize = renormalize

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, : self._slots]
        weights = by_tiles(lambda tile: tile.softmax(1), logits).gather(1, experts)
        if self._renormalize:
            weights = by_tiles(lambda tile: tile / tile.sum(1, keepdim=True), weights)
        finite = logits.isfinite().all(1, keepdim=True)
        return experts.int().contiguous(), weights.where(finite, torch.nan)

    def add_to(
        self, residual: Tensor, outputs: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        by_slot = outputs.float().view(len(residual), self._slots, -1)
        total = torch.zeros_like(residual)
        for slot in range(self._slots):
            total += by_slot[:, slot] * weights[:, slot, None]
        residual += total * scale
