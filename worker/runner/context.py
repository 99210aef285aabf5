"""What the runner's threads share."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from batchmill.jobs.settings import Settings
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.store import Store


class Mode(NamedTuple):
    """Every way in which a fleet's worker differs from the runner of `batchmill run`."""

    owns_store: bool  # no other process uses the store, so any lease in it is a dead runner's
    can_wait: bool  # a model that is unavailable now will be tried again
    logs_fallbacks: bool  # else the parent process prints them
    first_lines: int  # the lines to lease while the first model loads
    prefetch: float  # the lines to lease after that, as a share of what the engine queues


# A fleet's worker leases a little over one full batch. More would keep shards from its peers.
FLEET = Mode(owns_store=False, can_wait=True, logs_fallbacks=True, first_lines=0, prefetch=0.6)
LOCAL = Mode(owns_store=True, can_wait=False, logs_fallbacks=False, first_lines=512, prefetch=1)


@dataclass(eq=False)
class WorkerContext:
    name: str
    store: Store
    settings: Settings
    queue: str
    end_job: Callable[[JobProgress], object] | None = None  # does nothing unless the job is over
    mode: Mode = FLEET
    stopping: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _counts: Counts = field(default_factory=Counts)
    _events: Counter[str] = field(default_factory=Counter)

    def stop(self) -> None:
        """This takes no lock, so that a signal handler may call it."""
        self.stopping = True

    def count(self, event: str, counts: Counts | None = None) -> None:
        with self._lock:
            self._events[event] += 1
            if counts:
                self._counts.add(counts)

    def totals(self) -> tuple[Counts, Counter[str]]:
        """The records checkpointed so far, and how often each event has happened."""
        with self._lock:
            return self._counts.model_copy(deep=True), self._events.copy()
