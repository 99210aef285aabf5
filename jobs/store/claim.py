"""Timed claims, which keep other processes from repeating work that one process has begun.

A claim is a holder and a deadline inside a stored document, and is taken by a conditional write of
that document. Unlike a shard's lease it fences nobody out, so the work must be safe to repeat.
"""

import time

from batchmill.jobs.store.versioned import new_token


class TimedClaim:
    """One attempt to hold a claim for `seconds`. A stored claim may have asked for `longest`."""

    def __init__(self, seconds: float, longest: float | None = None) -> None:
        self.holder = new_token()
        self._seconds = seconds
        self._longest = longest or seconds

    def may_replace(self, stored_deadline: float) -> bool:
        """Whether a stored claim has run out, or lies so far ahead that its clock was wrong."""
        return not 0 < stored_deadline - time.time() <= 2 * self._longest

    def deadline(self) -> float:
        return time.time() + self._seconds
