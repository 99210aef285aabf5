"""The forward pass on one device. It owns the KV cache's tensors, and knows no sequence."""

import numpy as np
import torch
from torch import Tensor

from batchmill.worker.engine.model_runner.cuda_graphs import CudaGraphs
from batchmill.worker.engine.model_runner.forward_batch import ForwardBatch
from batchmill.worker.engine.model_runner.prefault import Prefaulter
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.models.model import Model


class ModelRunner:
    def __init__(self, model: Model, blocks: int) -> None:
        self.blocks = blocks
        self.caches = model.new_caches(blocks)
        self.device = model.embeddings.device
        self.graphs: CudaGraphs | None = None
        self.pages: Prefaulter | None = None
        self._model = model

    def __call__(self, tokens: Tensor, layout: ForwardBatch) -> Tensor:
        """The hidden states of the wanted rows, which last until the next call."""
        if self.pages:
            self.pages.reach(int(layout.block_tables.max()) + 1)
        if layout.copies:
            sources, targets = to_device(np.array(layout.copies).T, np.int64, self.device)
            for cache in self.caches:
                cache.index_copy_(0, targets, cache.index_select(0, sources))
        if self.graphs and self.replays(tokens):
            return self.graphs.replay(tokens, layout)
        wanted_rows = to_device(layout.wanted_rows, np.int32, self.device)
        return self._model.forward(tokens, layout.batch(self.device), self.caches, wanted_rows)

    def replays(self, tokens: Tensor) -> bool:
        return self.graphs is not None and len(tokens) <= self.graphs.largest

    def blank_tokens(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)
