"""A loaded decoder and its forward pass."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from batchmill.kernels.ops.linear import Linear
from batchmill.worker.layers.block import Block, ForwardBatch, PagedState
from batchmill.worker.models.config import ModelInfo


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    quantization: str | None  # the checkpoint's format or the scheme of --quantize
    embeddings: Tensor
    embedding_scale: float
    blocks: list[Block]
    lm_head: Linear  # from the residual stream to float32 logits

    @property
    def device(self) -> torch.device:
        return self.embeddings.device

    @cached_property
    def states(self) -> list[PagedState]:
        """What the blocks keep between steps. `forward` takes a cache for each."""
        return [block.mixer.state for block in self.blocks if block.mixer]

    def forward(self, batch: ForwardBatch, caches: list[Tensor]) -> Tensor:
        """Add the batch to the caches. Returns its output rows, as float32 [R, hidden_size]."""
        residual = self.embeddings.index_select(0, batch.tokens).float()
        if self.embedding_scale != 1:
            residual *= self.embedding_scale
        remaining = caches[::-1]
        for mixer, branch, scale in self.blocks:
            x = mixer(residual, batch, remaining.pop()) if mixer else residual
            if mixer and not remaining:  # after the last mixer, no row depends on another
                residual, x = (rows.index_select(0, batch.output_rows) for rows in (residual, x))
                if not len(x):
                    break
            branch.add_to(residual, x, scale)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [R, hidden_size] -> float32 [R, vocab_size]."""
        return self.lm_head(hidden) if len(hidden) else hidden.new_empty(0, self.info.vocab_size)
