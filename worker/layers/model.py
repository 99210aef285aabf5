"""A loaded decoder and its forward pass."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from batchmill.kernels.ops.rows import RowKernel
from batchmill.worker.layers.block import Block, Caches, ForwardBatch, State
from batchmill.worker.layers.embedding import Embedding
from batchmill.worker.models.config import ModelInfo


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    quantization: str | None  # the checkpoint's format or the scheme of --quantize
    embed: Embedding
    blocks: list[Block]
    lm_head: RowKernel | None  # from the residual stream to float32 logits
    soft_cap: RowKernel | None
    pooler: RowKernel | None = None  # from the residual stream to a vector or a score

    @property
    def device(self) -> torch.device:
        return self.embed.table.device

    @property
    def hidden_size(self) -> int:
        return self.embed.table.shape[1]

    @cached_property
    def states(self) -> list[State]:
        """What the blocks keep between steps. `forward` takes a cache for each."""
        return list(dict.fromkeys(s for b in self.blocks if b.mixer for s in b.mixer.states))

    @cached_property
    def _last_mixer(self) -> int:
        return max((index for index, block in enumerate(self.blocks) if block.mixer), default=0)

    def forward(self, batch: ForwardBatch, caches: Caches) -> Tensor:
        """Add the batch to the caches. Returns its output rows, as float32 [R, hidden_size]."""
        residual, last_mixer = self.embed(batch.tokens), self._last_mixer
        for index, (mixer, branch, scale, rescale) in enumerate(self.blocks):
            x = mixer(residual, batch, caches) if mixer else residual
            if index == last_mixer:  # from here on, no row depends on another
                residual, x = (rows.index_select(0, batch.output_rows) for rows in (residual, x))
                if not len(x):
                    break
            branch.add_to(residual, x, scale)
            if rescale is not None:
                residual *= rescale
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [R, hidden_size] -> float32 [R, vocab_size]."""
        if not len(hidden):
            return hidden.new_empty(0, self.info.vocab_size)
        assert self.lm_head is not None
        logits = self.lm_head(hidden)
        return self.soft_cap(logits) if self.soft_cap else logits
