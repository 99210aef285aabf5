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

from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.attention import AttentionMetadata
from batchmill.worker.engine.model_runner.forward_batch import ForwardBatch
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.models.model import Model

Step = Callable[[], None]

_SIZES = (8, 32, 64, 128, 192, 256, 384, 512)  # few, since each adds to a cold start

log = logging.getLogger(__name__)


class CudaGraphs:
    def __init__(self, model: Model, caches: list[Tensor], max_sequences: int) -> None:
        self.largest = min(max_sequences, _SIZES[-1])
        self._sizes = [*(size for size in _SIZES if size < self.largest), self.largest]
        self._model = model
        self._caches = caches
        self._device = model.embeddings.device
        self._replays: dict[int, Step] = {}

        zeros = partial(torch.zeros, dtype=torch.int32, device=self._device)
        rows, blocks = self.largest, -(-model.config.context_length // BLOCK_TOKENS)
        self._tokens, self._wanted_rows = zeros(rows), zeros(rows)
        tables = zeros(rows, min(blocks, len(caches[0])))
        self._batch = AttentionMetadata(zeros(rows), zeros(rows), zeros(rows + 1), tables)
        self._hidden = zeros(rows, model.config.width, dtype=torch.float32)

    def capture(self) -> bool:
        """Record each size, while the cache is still empty. Returns whether that worked."""
        steps = {size: partial(self._forward, size) for size in reversed(self._sizes)}
        for size, step in steps.items():  # kernels compile and load when they first run
            self._fill(self._tokens[:0], ForwardBatch.rehearsal(size))
            step()
        try:
            self._replays = dict(zip(steps, record([*steps.values()], self._device), strict=True))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            log.warning("CUDA graphs are off, and decoding is slower: capture failed (%s).", reason)
        return bool(self._replays)

    def replay(self, tokens: Tensor, layout: ForwardBatch) -> Tensor:
        """As `Model.forward`, for up to `largest` tokens. The next call overwrites the result."""
        size = next(size for size in self._sizes if size >= len(tokens))
        self._fill(tokens, layout.padded(size))
        self._replays[size]()
        return self._hidden[: len(layout.wanted_rows)]

    def _fill(self, tokens: Tensor, layout: ForwardBatch) -> None:
        """Tokens and table entries that earlier steps left behind are valid, and have no effect."""
        wanted_rows = to_device(layout.wanted_rows, np.int32, self._device)
        sources = tokens, wanted_rows, *vars(layout.batch(self._device)).values()
        buffers = self._tokens, self._wanted_rows, *vars(self._batch).values()
        for buffer, source in zip(buffers, sources, strict=True):
            buffer[tuple(map(slice, source.shape))] = source

    def _forward(self, size: int) -> None:
        whole = self._batch
        batch = AttentionMetadata(
            whole.positions[:size],
            whole.sequence_of_row[:size],
            whole.first_rows[: size + 1],
            whole.block_tables[:size],
        )
        tokens, wanted_rows = self._tokens[:size], self._wanted_rows[:size]
        self._hidden[:size] = self._model.forward(tokens, batch, self._caches, wanted_rows)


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
