"""Shares the requests that may be queued in an engine between the jobs that have some."""

from collections import Counter


class Backlog:
    """Each job may fill its share whatever the others hold, and any room that they leave.

    So a new job never waits for room, and the total passes `size` until the others have drained.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._total = 0
        self._by_job: Counter[str] = Counter()
        self._shares: dict[str, float] = {}  # of those jobs
        self._requests: dict[int, tuple[str, int]] = {}

    def room(self, job: str | None = None, share: float = 1) -> int:
        """The weight that a job may still add. Without a job, what is free for anyone."""
        free = max(self.size - self._total, 0)
        if job is None:
            return free
        all_shares = sum(self._shares.values()) + (job not in self._shares) * share
        return max(free, max(int(self.size * share / all_shares), 1) - self._by_job[job])

    def add(self, key: int, job: str, weight: int, share: float = 1) -> None:
        if weight:
            self._shares[job] = share
            self._requests[key] = job, weight
            self._by_job[job] += weight
            self._total += weight

    def set_weight(self, key: int, weight: int) -> None:
        job, _ = self._requests[key]
        share = self._shares[job]
        self.discard(key)
        self.add(key, job, weight, share)

    def discard(self, key: int) -> None:
        if key in self._requests:
            job, weight = self._requests.pop(key)
            self._total -= weight
            self._by_job[job] -= weight
            if not self._by_job[job]:
                del self._by_job[job], self._shares[job]
