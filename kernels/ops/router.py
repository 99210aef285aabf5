"""Routing tokens to experts, and summing the experts' outputs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import KernelSpec, labelled
from batchmill.kernels.ops.rows import by_tiles

TINY = 1e-20  # keeps a sum of sigmoids above zero, as transformers does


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


@dataclass(frozen=True, eq=False)
class RouterSpec(KernelSpec[Router]):
    """The routing weights are a softmax over all the experts, or each logit's sigmoid."""

    experts: int
    slots: int  # the experts that each token goes to
    renormalize: bool  # make the chosen experts' weights sum to 1
    width: int | None  # of the residual stream; None if `add_to` is not used
    # [experts]. With it, the weights are sigmoids. It is added to them for the choice alone.
    sigmoid_bias: Tensor | None = None

    def label(self) -> str:
        name = labelled(
            f"mixer {self.slots} of {self.experts}",
            renormalized=self.renormalize,
            sigmoid=self.sigmoid_bias is not None,
        )
        return name if self.width is None else f"{name} width {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> Router:
        return ReferenceRouter(self)


class ReferenceRouter:
    def __init__(self, spec: RouterSpec) -> None:
        self._slots = spec.slots
        self._renormalize = spec.renormalize
        self._bias = spec.sigmoid_bias

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._bias is None:
            weights, merits = by_tiles(lambda tile: tile.softmax(1), logits), logits
        else:
            weights = by_tiles(lambda tile: 1 / (1 + (-tile).exp()), logits)
            merits = weights + self._bias.to(weights)
        experts = merits.argsort(dim=1, descending=True, stable=True)[:, : self._slots]
        weights = weights.gather(1, experts)
        if self._renormalize:
            weights = by_tiles(lambda tile: tile / (tile.sum(1, keepdim=True) + TINY), weights)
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
