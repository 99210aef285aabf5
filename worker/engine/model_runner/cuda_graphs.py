"""Small steps, padded to a few sizes and read from fixed buffers, so that a GPU can replay them.

Launching a decode step's kernels from Python takes longer than running them; replaying a CUDA
graph is one call. A CPU has nothing to record, and runs the same padded step afresh.
"""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from batchmill.worker.engine.kv_cache.sizes import blocks_for
from batchmill.worker.engine.kv_cache.tensors import KvCache
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.layers.block import ForwardBatch
from batchmill.worker.layers.model import Model

Step = Callable[[], None]

_SIZES = (8, 32, 64, 128, 192, 256, 384, 512)  # few, since each adds to a cold start

log = logging.getLogger(__name__)


class CudaGraphs:
    def __init__(self, model: Model, cache: KvCache, max_sequences: int) -> None:
        self.largest = rows = min(max_sequences, _SIZES[-1])
        self._sizes = [*(size for size in _SIZES if size < rows), rows]
        self._model = model
        self._cache = cache
        self._replays: dict[int, Step] = {}

        widest = min(blocks_for(model.info.context_length), cache.sizes.blocks)
        tables = np.zeros((rows, widest), np.int32)
        largest = HostBatch.dummy(rows)._replace(block_tables=tables, window_tables=tables.copy())
        tokens = torch.zeros(rows, dtype=torch.int32, device=model.device)
        self._inputs = largest.on_device(tokens)
        self._hidden = tokens.new_zeros(rows, model.hidden_size, dtype=torch.float32)

    def capture(self) -> bool:
        """Record each size, while the cache is still empty. Returns whether that worked."""
        steps = {size: partial(self._forward, size) for size in reversed(self._sizes)}
        for size, step in steps.items():  # kernels compile and load when they first run
            self._fill(self._inputs.tokens[:0], HostBatch.dummy(size))
            step()
        try:
            replays = record([*steps.values()], self._model.device)
            self._replays = dict(zip(steps, replays, strict=True))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            log.warning("CUDA graphs are off, and decoding is slower: capture failed (%s).", reason)
        return bool(self._replays)

    def replay(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        """As `Model.forward`, for up to `largest` tokens. The next call overwrites the result."""
        size = next(size for size in self._sizes if size >= len(tokens))
        self._fill(tokens, batch.padded(size))
        self._replays[size]()
        return self._hidden[: len(batch.output_rows)]

    def _fill(self, tokens: Tensor, batch: HostBatch) -> None:
        """Tokens and table entries that earlier steps left behind are valid, and have no effect."""
        for name, source in vars(batch.on_device(tokens)).items():
            getattr(self._inputs, name)[tuple(map(slice, source.shape))] = source

    def _forward(self, size: int) -> None:
        unused = self.largest - size
        inputs = {name: whole[: len(whole) - unused] for name, whole in vars(self._inputs).items()}
        self._hidden[:size] = self._model.forward(ForwardBatch(**inputs), self._cache.tensors)


def record(steps: list[Step], device: torch.device) -> list[Step]:
    """A replay of each step. They share their memory, so the largest should come first."""
    if device.type == "cpu":
        return steps
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in steps]
    # Not `torch.cuda.graph`, which stays on its own stream after a capture has failed.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for graph, step in zip(graphs, steps, strict=True):
            # NCCL's watchdog makes calls of its own meanwhile, from another thread.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
    torch.cuda.synchronize(device)
    return [graph.replay for graph in graphs]
