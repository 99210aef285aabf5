"""What the runner's threads share."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from batchmill.jobs.settings import Settings
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.store import Store


@dataclass(eq=False)
class WorkerContext:
    name: str
    store: Store
    settings: Settings
    queue: str
    conclude: Callable[[JobProgress], object] | None = None  # ends a job, if it is over
    alone: bool = False  # no other process uses the store, so any lease in it is a dead one
    stopping: bool = False  # a plain flag, so that a signal handler may set it
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _tally: Counts = field(default_factory=Counts)
    _events: Counter[str] = field(default_factory=Counter)

    def count(self, event: str, tally: Counts | None = None) -> None:
        with self._lock:
            self._events[event] += 1
            if tally:
                self._tally.add(tally)

    def totals(self) -> tuple[Counts, Counter[str]]:
        """The records checkpointed so far, and how often each event has happened."""
        with self._lock:
            return self._tally.model_copy(deep=True), self._events.copy()
