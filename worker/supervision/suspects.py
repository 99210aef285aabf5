"""Which generations may run, while the one that ends engines is being looked for.

After a crash those that had started are split into groups, which run one after another with the
engine to themselves. A group that crashes is split again, until one generation crashes alone.
"""

from collections import deque

_GROUPS = 4  # more groups mean fewer restarts, but emptier batches


class Suspects:
    def __init__(self) -> None:
        self._groups: deque[set[int]] = deque()

    @property
    def on_trial(self) -> set[int] | None:
        """The keys that have the engine to themselves; None when anything may run."""
        return self._groups[0] if self._groups else None

    def clear(self, key: int) -> bool:
        """A generation has ended or was cancelled. Returns whether that ends the current trial."""
        trial = self.on_trial
        for group in self._groups:
            group.discard(key)
        self._groups = deque(group for group in self._groups if group)
        return trial is not self.on_trial

    def accuse(self, keys: list[int]) -> int | None:
        """These were in a crash. Returns the culprit, if it had been left alone to prove that."""
        if self._groups and len(self._groups[0]) == 1:
            return self._groups.popleft().pop()
        if self._groups:
            self._groups[0].difference_update(keys)
            if not self._groups[0]:
                self._groups.popleft()
        size = -(-len(keys) // _GROUPS)
        self._groups.extendleft(set(keys[i : i + size]) for i in range(0, len(keys), size))
        return None
