"""Takes the page faults of a CPU's KV cache on several cores.

The cache gets its memory as it is first written, which in a virtual machine can cost milliseconds a
megabyte. Left to the kernels, those faults come one at a time: a layer's new blocks share a page.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from batchmill.kernels.host import HUGE_PAGE


class Prefaulter:
    def __init__(self, caches: list[Tensor], threads: int) -> None:
        self._layers = [(cache.view(torch.uint8).view(-1), cache[0].nbytes) for cache in caches]
        self._pool = ThreadPoolExecutor(threads)
        self._reached = 0

    def reach(self, blocks: int) -> None:
        """Fault in the first `blocks`. This writes zeros, but only to blocks not reached before."""
        if blocks <= self._reached:
            return
        page_starts = []
        for layer, block_bytes in self._layers:
            start, end = self._reached * block_bytes, blocks * block_bytes
            if (first := start + -start % HUGE_PAGE) < end:
                page_starts.append(layer[first:end:HUGE_PAGE])
        list(self._pool.map(_write, page_starts))
        self._reached = blocks


@torch.inference_mode()
def _write(places: Tensor) -> None:
    places.zero_()
