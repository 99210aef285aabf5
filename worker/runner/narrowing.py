"""Finds the lines that kill whole workers, so that only they fail.

A shard whose workers keep dying before any checkpoint runs alone, a few lines at a time, and the
lease names those lines before they start. Whoever inherits the lease knows what was running.
"""

from collections import deque

from batchmill.jobs.records import Line, Problem
from batchmill.jobs.state.lease import ShardState
from batchmill.worker.runner.leased_shard import LeasedShard

MAX_ATTEMPTS = 3
MAX_ATTEMPTS_TO_LOAD = 12
GROUP_LINES = 16
STRIKES = 2

KILLER = Problem(
    "engine_crashed",
    f"{STRIKES} workers in a row died while they ran this request alone. "
    "Shorten it, or retry it on a larger machine.",
)
KILLER_MODEL = Problem(
    "batch_aborted",
    f"{MAX_ATTEMPTS_TO_LOAD} workers in a row died before this model answered anything. "
    "Check their memory limits, and retry.",
)


def needs_narrowing(history: ShardState) -> bool:
    return history.narrowing or history.attempts > MAX_ATTEMPTS


def dies_in_loading(history: ShardState) -> bool:
    return history.attempts > MAX_ATTEMPTS_TO_LOAD


class Narrowing:
    """Deals a holding's lines out in groups."""

    def __init__(self, leased: LeasedShard) -> None:
        self.leased = leased
        suspects = [line for line in leased.unfed if line.number in leased.history.suspects]
        self._singles = deque(suspects)
        self._strikes = leased.history.strikes + 1 if len(leased.history.suspects) == 1 else 0
        if suspects and self._strikes >= STRIKES:
            leased.unfed.remove(suspects[0])
            leased.fail(self._singles.pop(), KILLER)
        if not self._singles:
            self._strikes = 0

    def next_group(self) -> tuple[list[Line], int]:
        """Lines that are still unfed, and how many workers they have killed by themselves."""
        strikes, self._strikes = self._strikes, 0
        if self._singles:
            return [self._singles.popleft()], strikes
        unfed = self.leased.unfed
        return [unfed[index] for index in range(min(GROUP_LINES, len(unfed)))], 0
