"""The tensors of the cache on one device: one for each state that the model declares."""

import numpy as np

from batchmill.worker.engine.kv_cache.prefault import Prefaulter
from batchmill.worker.engine.kv_cache.sizes import CacheSizes
from batchmill.worker.engine.transfer import to_device
from batchmill.worker.layers.block import StateKind
from batchmill.worker.layers.model import Model


class KvCache:
    def __init__(self, model: Model, sizes: CacheSizes, threads: int | None = None) -> None:
        """With `threads`, which is for a CPU, new pages are faulted in ahead of the kernels."""
        counts = {
            StateKind.FULL: sizes.blocks,
            StateKind.WINDOW: sizes.window_blocks,
            StateKind.RECURRENT: sizes.slots,
        }
        self.sizes = sizes
        self.tensors = {state: state.allocate(counts[state.kind]) for state in model.states}
        self._device = model.device
        self._by_kind = {
            kind: [tensor for state, tensor in self.tensors.items() if state.kind is kind]
            for kind in (StateKind.FULL, StateKind.WINDOW)
        }
        self._prefaulters = {
            kind: Prefaulter(tensors, threads)
            for kind, tensors in self._by_kind.items()
            if threads and tensors
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def prepare(self, kind: StateKind, blocks_used: int, copies: list[tuple[int, int]]) -> None:
        """Get one kind of block ready for a step, and copy each (source, target) block."""
        if prefaulter := self._prefaulters.get(kind):
            prefaulter.reach(blocks_used)
        if copies:
            sources, targets = to_device(np.array(copies).T, np.int64, self._device)
            for tensor in self._by_kind[kind]:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))


def unit_bytes(model: Model, kind: StateKind) -> int:
    """What one block or slot takes on this device, over all the layers."""
    return sum(state.unit_bytes for state in model.states if state.kind is kind)
