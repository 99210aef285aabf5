"""The tensors of the KV cache on one device: one for each state that the model declares."""

import numpy as np

from batchmill.worker.engine.kv_cache.prefault import Prefaulter
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.layers.model import Model


class KvCache:
    def __init__(self, model: Model, blocks: int, threads: int | None = None) -> None:
        """With `threads`, which is for a CPU, new pages are faulted in ahead of the kernels."""
        self.blocks = blocks
        self.tensors = [state.allocate(blocks) for state in model.states]
        self._device = model.device
        self._prefaulter = Prefaulter(self.tensors, threads) if threads else None

    def prepare(self, blocks_used: int, copies: list[tuple[int, int]]) -> None:
        """Get ready for a step, and copy each (source, target) block."""
        if self._prefaulter:
            self._prefaulter.reach(blocks_used)
        if copies:
            sources, targets = to_device(np.array(copies).T, np.int64, self._device)
            for tensor in self.tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))


def block_bytes(model: Model) -> int:
    """What one block takes on this device, over all the layers."""
    return sum(state.block_bytes for state in model.states)
