"""Timed claims, which keep other processes from repeating work that one process has begun.

A claim is a holder and a deadline inside a stored document, and is taken by a conditional write of
that document. Unlike a shard's lease it fences nobody out, so the work must be safe to repeat.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from batchmill.jobs.store.versioned import new_token

T = TypeVar("T")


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

    def renewing(self, items: Iterable[T], extend: Callable[[float], None]) -> Iterator[T]:
        """Pass items through, and store a new deadline after each third of the claim's time."""
        renewed_at = time.time()
        for item in items:
            if time.time() > renewed_at + self._seconds / 3:
                extend(self.deadline())
                renewed_at = time.time()
            yield item
