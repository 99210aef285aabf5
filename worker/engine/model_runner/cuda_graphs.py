"""Steps, padded to a few sizes and read from fixed buffers, so that a GPU can replay them.

Launching a decode step's kernels from Python takes longer than running them; replaying a CUDA
graph is one call. A CPU has nothing to record, and runs the same padded step afresh.
"""

import logging
import math
from bisect import bisect_left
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

MOST_TOKENS = 2048  # a larger step takes longer to run than to launch
# Few, since each adds to a cold start. Padding a step to whole tiles of a matmul costs little.
_SIZES = (8, 32, 64, 128, 192, *range(256, MOST_TOKENS, 128))
_TABLE_ENTRIES = 1 << 22  # 16 MB, however long the context and however many the sequences

log = logging.getLogger(__name__)


class CudaGraphs:
    """One graph for each size in tokens serves any mix of prompts and decoding."""

    def __init__(self, model: Model, cache: KvCache, step_tokens: int, max_sequences: int) -> None:
        rows = min(step_tokens, MOST_TOKENS)
        self._sizes = [*(size for size in _SIZES if size < rows), rows]
        self._max_sequences = sequences = min(max_sequences, rows)
        self._model = model
        self._cache = cache
        self._replays: dict[int, Step] = {}

        widest = min(blocks_for(model.info.context_length), cache.sizes.blocks)
        tables = np.zeros(min(sequences * widest, _TABLE_ENTRIES), np.int32)
        largest = self._padded(HostBatch.dummy(1), rows)
        largest = largest._replace(block_tables=tables, window_tables=tables.copy())
        tokens = torch.zeros(rows, dtype=torch.int32, device=model.device)
        buffers = largest.on_device(tokens)
        self._inputs = {size: self._views(buffers, size, widest) for size in self._sizes}
        self._hidden = tokens.new_zeros(sequences, model.hidden_size, dtype=torch.float32)

    def capture(self) -> bool:
        """Record each size, while the cache is still empty. Returns whether that worked."""
        steps = {size: partial(self._forward, size) for size in reversed(self._sizes)}
        for size, step in steps.items():  # kernels compile and load when they first run
            self._fill(size, self._inputs[size]["tokens"][:0], HostBatch.dummy(1))
            step()
        try:
            replays = record([*steps.values()], self._model.device)
            self._replays = dict(zip(steps, replays, strict=True))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            log.warning("CUDA graphs are off, and decoding is slower: capture failed (%s).", reason)
        return bool(self._replays)

    def fits(self, batch: HostBatch) -> bool:
        """Scoring a prompt can take more output rows than a graph has: one for each sequence."""
        if len(batch.positions) > self._sizes[-1]:
            return False
        sequences, width = self._inputs[self._size_for(batch)]["block_tables"].shape
        widest = max(batch.block_tables.shape[1], batch.window_tables.shape[1])
        return max(len(batch.block_tables), len(batch.output_rows)) <= sequences and widest <= width

    def replay(self, tokens: Tensor, batch: HostBatch) -> Tensor:
        """As `Model.forward`, for a batch that fits. The next call overwrites the result."""
        size = self._size_for(batch)
        self._fill(size, tokens, batch)
        self._replays[size]()
        return self._hidden[: len(batch.output_rows)]

    def _size_for(self, batch: HostBatch) -> int:
        return self._sizes[bisect_left(self._sizes, len(batch.positions))]

    def _padded(self, batch: HostBatch, size: int) -> HostBatch:
        return batch.padded(size, min(size, self._max_sequences))

    def _views(self, buffers: ForwardBatch, size: int, widest: int) -> dict[str, Tensor]:
        """The start of each buffer. A smaller step has room for wider tables."""
        sequences, padded = min(size, self._max_sequences), self._padded(HostBatch.dummy(1), size)
        table = sequences, min(widest, len(buffers.block_tables) // sequences)
        shapes = {name: np.shape(array) for name, array in padded._asdict().items()}
        shapes |= {"tokens": (size,), "block_tables": table, "window_tables": table}
        return {
            name: whole.flatten()[: math.prod(shapes[name])].view(shapes[name])
            for name, whole in vars(buffers).items()
        }

    def _fill(self, size: int, tokens: Tensor, batch: HostBatch) -> None:
        """Tokens and table entries that earlier steps left behind are valid, and have no effect."""
        for name, source in vars(self._padded(batch, size).on_device(tokens)).items():
            self._inputs[size][name][tuple(map(slice, source.shape))] = source

    def _forward(self, size: int) -> None:
        hidden = self._model.forward(ForwardBatch(**self._inputs[size]), self._cache.tensors)
        self._hidden[: len(hidden)] = hidden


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
