"""Bisects the requests that were running in a crash, to find the one that causes it.

The suspects are split into groups, which run one after another with the engine to themselves.
A group that crashes is split again, until one request crashes alone.
"""

import math
from collections import deque

_GROUPS = 4  # more groups mean fewer restarts, but emptier batches


class Suspects:
    def __init__(self) -> None:
        self._groups: deque[set[int]] = deque()

    @property
    def isolated(self) -> set[int] | None:
        """The keys that have the engine to themselves; None when anything may run."""
        return self._groups[0] if self._groups else None

    def discard(self, key: int) -> bool:
        """Forget a request that has ended. Returns whether it was the isolated group's last."""
        isolated = self.isolated
        for group in self._groups:
            group.discard(key)
        self._groups = deque(group for group in self._groups if group)
        return isolated is not self.isolated

    def record_crash(self, keys: list[int]) -> int | None:
        """Split the requests that were running. Returns the culprit, if it was isolated alone."""
        if self._groups and len(self._groups[0]) == 1:
            return self._groups.popleft().pop()
        if self._groups:
            self._groups[0].difference_update(keys)
            if not self._groups[0]:
                self._groups.popleft()
        size = math.ceil(len(keys) / _GROUPS)
        self._groups.extendleft(set(keys[i : i + size]) for i in range(0, len(keys), size))
        return None
