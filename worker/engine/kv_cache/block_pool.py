"""Who holds which block of the KV cache. Only numbers: the tensors are the executor's."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """Counts references to blocks.

    A block that nobody holds is blank, or idle: it keeps a cached prefix until its room is needed.
    """

    def __init__(self, size: int, on_evict: Callable[[int], None]) -> None:
        self.size = size
        self._on_evict = on_evict
        self._references = [0] * size
        self._cached: set[int] = set()
        self._blank = list(reversed(range(size)))  # a stack: pages touched before come first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def references(self, block: int) -> int:
        return self._references[block]

    def allocate(self) -> int:
        if not self._blank:
            self._on_evict(next(iter(self._idle)))
        block = self._blank.pop()
        self._references[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._references[block] += 1
        self._idle.pop(block, None)

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            if block in self._cached:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def keep(self, block: int) -> None:
        """Let a held block idle when it is released, until `on_evict` calls `forget` for it."""
        self._cached.add(block)

    def forget(self, block: int) -> None:
        self._cached.remove(block)
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)
