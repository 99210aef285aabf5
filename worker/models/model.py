"""A decoder's forward pass, as calls to kernels.

Between kernels stand only gathers, and single multiplications or additions, whose results are
exact to the bit. Nothing waits for the device, and no shape depends on a value.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.ops.attention import Attention, AttentionMetadata
from batchmill.kernels.ops.linear import GroupedLinear, Linear
from batchmill.kernels.ops.router import Router
from batchmill.kernels.ops.rows import RowKernel
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.rank import Rank


class Branch(Protocol):
    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """residual += scale * f(x). The two may be the same tensor."""


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        self.down.add_to(residual, self.gate_up(x), scale)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes, weighted by the sigmoid of a gate."""

    mlp: Mlp
    gate: Linear  # gives (g, 0), whose softmax starts with sigmoid(g)
    softmax: Router

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        ranking, shares = self.softmax.route(self.gate(x))
        sigmoid = shares[:, :1].where(ranking[:, :1] == 0, shares[:, 1:])
        residual += self.mlp.down(self.mlp.gate_up(x)) * (sigmoid * scale)


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: RowKernel
    router: Linear
    mixer: Router
    gate_up: GroupedLinear
    down: GroupedLinear
    shared: SharedExpert | None

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        x = self.norm(x)
        experts, shares = self.mixer.route(self.router(x))
        outputs = self.down(self.gate_up(x, experts), experts)
        self.mixer.add_to(residual, outputs, shares, scale)
        if self.shared:
            self.shared.add_to(residual, x, scale)


@dataclass(frozen=True)
class SummedOverRanks:
    """A branch of which each rank computes a part."""

    part: Branch
    rank: Rank
    scattered_inputs: Tensor | None = None  # see `Matrix`; they lie on every rank

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        if self.scattered_inputs is not None:
            whole = self.rank.gather(x).transpose(0, 1).flatten(1)
            x = whole.index_select(1, self.scattered_inputs)
        partial = torch.zeros_like(residual)
        self.part.add_to(partial, x, scale)
        residual += self.rank.total(partial)


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    attention: Attention
    attention_output: Branch
    feed_forward: Branch


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    quantization: str | None  # the checkpoint's format or the scheme of --quantize
    embeddings: Tensor
    layers: list[Layer]
    head: Linear  # from the residual stream to float32 logits

    @property
    def block_bytes(self) -> int:
        """What one block of the KV cache takes on this device, over all layers."""
        return sum(cache.nbytes for cache in self.new_caches(1))

    def new_caches(self, blocks: int) -> list[Tensor]:
        return [layer.attention.new_cache(blocks) for layer in self.layers]

    def forward(
        self, tokens: Tensor, batch: AttentionMetadata, caches: list[Tensor], rows: Tensor
    ) -> Tensor:
        """Cache the keys and values of `tokens`, int32 [T], and return the residual stream of
        `rows`, int32 [R], as float32 [R, width]. R may be 0."""
        scale = self.config.branch_scale
        residual = self.embeddings.index_select(0, tokens).float()
        if self.config.embedding_scale != 1:
            residual *= self.config.embedding_scale
        for layer, cache in zip(self.layers, caches, strict=True):
            attended = layer.attention(layer.qkv(residual), batch, cache)
            if layer is self.layers[-1]:  # nothing more is needed of the other rows
                residual, attended = residual.index_select(0, rows), attended.index_select(0, rows)
                if not len(rows):
                    break
            layer.attention_output.add_to(residual, attended, scale)
            layer.feed_forward.add_to(residual, residual, scale)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [R, width] -> float32 [R, vocab_size]."""
        return self.head(hidden) if len(hidden) else hidden.new_empty(0, self.config.vocab_size)
