"""Removes old jobs, evaluation reports and uploads, for `prune` and BATCHMILL_KEEP.

Only what every tick needs is here, as the rest is slow to import.
"""

import time
from typing import Literal

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document, new_token

Kind = Literal["report", "job", "upload"]
MARKS = "index/pruning/"
_FOLDER = "index/retention/"
_TURN = f"{_FOLDER}turn.json"
_LONGEST_PAUSE_SECONDS = 3600
_PASSES_PER_PERIOD = 20
_CLOCK_SLACK_SECONDS = 900


class _Turn(Document):
    started_at: float = 0
    holder: str = ""


def has_unfinished_removals(store: Store) -> bool:
    return any(store.entries(MARKS))


def take_turn(store: Store, keep_seconds: float) -> bool:
    """Whether a pass is due, and this process is the one to make it."""
    last, version = _Turn.read_versioned(store, _TURN, rebuild=_Turn)
    now, pause = time.time(), min(keep_seconds / _PASSES_PER_PERIOD, _LONGEST_PAUSE_SECONDS)
    if last and abs(now - last.started_at) < pause:  # a time far ahead came from a wrong clock
        return False
    if not store.swap(_TURN, _Turn(started_at=now, holder=new_token()).encode(), version):
        return False
    _check_clock(store, now)
    return True


def hand_over(store: Store) -> None:
    """Let the next tick go on with a pass that has stopped early."""
    store.put(_TURN, _Turn(holder=new_token()).encode())


def _check_clock(store: Store, now: float) -> None:
    """A tick whose clock runs ahead would find everything old. The store has just dated a write."""
    for entry in store.entries(_FOLDER):
        if entry.key == _TURN and (ahead := now - entry.modified_at) > _CLOCK_SLACK_SECONDS:
            raise BatchmillError(
                f"BATCHMILL_KEEP is not applied, as this machine's clock is {ahead / 60:,.0f} "
                "minutes ahead of the store's."
            )
