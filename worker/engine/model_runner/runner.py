"""The model runner: the forward pass on one device. It knows no sequence."""

import torch
from torch import Tensor

from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner.cuda_graphs import CudaGraphs
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.layers.block import StateKind
from batchmill.worker.layers.model import Model


class ModelRunner:
    def __init__(self, model: Model, cache: KvCache) -> None:
        self.cache = cache
        self.graphs: CudaGraphs | None = None
        self._model = model

    def __call__(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        """The hidden states of the output rows, which last until the next call."""
        self.cache.prepare(StateKind.FULL, int(batch.block_tables.max()) + 1, batch.copies)
        self.cache.prepare(
            StateKind.WINDOW, int(batch.window_tables.max()) + 1, batch.window_copies
        )
        if self.graphs and self.replays(batch):
            return self.graphs.replay(tokens, batch)
        return self._model.forward(batch.on_device(tokens), self.cache.tensors)

    def replays(self, batch: HostBatch) -> bool:
        return self.graphs is not None and self.graphs.fits(batch)

    def dummy_tokens(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._model.device)
