"""Reference counts for one kind of block or slot, and the order in which they are evicted."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """A block with no references is free, or evictable: it keeps a cached prefix for now."""

    def __init__(self, size: int, on_evict: Callable[[int], None]) -> None:
        self.size = size
        self._on_evict = on_evict
        self._references = [0] * size
        self._is_cached = [False] * size
        self._free = list(reversed(range(size)))  # a stack: pages touched before come first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def references(self, block: int) -> int:
        return self._references[block]

    def allocate(self) -> int:
        if not self._free:
            self._on_evict(next(iter(self._evictable)))
        block = self._free.pop()
        self._references[block] = 1
        return block

    def acquire(self, block: int) -> None:
        self._references[block] += 1
        self._evictable.pop(block, None)

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            if self._is_cached[block]:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def mark_cached(self, block: int) -> None:
        """Keep a block's contents after its release, until `on_evict` unmarks it."""
        self._is_cached[block] = True

    def unmark_cached(self, block: int) -> None:
        self._is_cached[block] = False
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)
