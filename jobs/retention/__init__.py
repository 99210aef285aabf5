"""Removes old jobs, evaluation reports and uploads, for `prune` and BATCHMILL_KEEP.

Only what every tick needs is here, as the rest is slow to import.
"""

import time

from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document, new_token

REMOVALS = "index/pruning/"
_TURN = "index/retention.json"
_LONGEST_PAUSE_SECONDS = 3600
_PASSES_PER_PERIOD = 20


class _Turn(Document):
    started_at: float = 0
    holder: str = ""


def has_unfinished_removals(store: Store) -> bool:
    return any(store.entries(REMOVALS))


def take_turn(store: Store, keep_seconds: float) -> bool:
    """Whether a pass is due, and this process is the one to make it."""
    last, version = _Turn.read_versioned(store, _TURN, rebuild=_Turn)
    now, pause = time.time(), min(keep_seconds / _PASSES_PER_PERIOD, _LONGEST_PAUSE_SECONDS)
    if last and abs(now - last.started_at) < pause:  # a time far ahead came from a wrong clock
        return False
    ours = _Turn(started_at=now, holder=new_token())
    return store.swap(_TURN, ours.encode(), version) is not None


def hand_over(store: Store) -> None:
    """Let the next tick go on with a pass that has stopped early."""
    store.put(_TURN, _Turn(holder=new_token()).encode())
