"""Who is working: each worker keeps a heartbeat in the store while it lives."""

import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from pydantic import Field

from batchmill.jobs.errors import Damaged, NewerFormat, UnknownFormat
from batchmill.jobs.settings import covers
from batchmill.jobs.store import Entry, Store
from batchmill.jobs.store.versioned import Document

_FOLDER = "workers/"
_KEY = re.compile(rf"{_FOLDER}[^/]+/[A-Za-z0-9-]*-[0-9]+-[0-9a-f]{{4}}")  # host, process, token
_READS_A_SECOND = 20  # of heartbeats, by a process that watches a job


class WorkerInfo(Document):
    name: str
    queue: str
    started_at: float
    seen_at: float
    until: float  # without a newer heartbeat by then, it is taken for dead
    model: str | None
    device: str | None
    jobs: list[str]
    shards: int
    lines: int  # recorded since it started
    completion_tokens: int
    may_load: tuple[str, ...] = ("*",)  # its BATCHMILL_MODELS
    warnings: list[str] = Field(default_factory=list)  # why it is slow, or refuses to be
    reads_format: int = 1  # the newest format of the jobs that it runs

    @property
    def key(self) -> str:
        return f"{_FOLDER}{self.queue}/{self.name}"

    def allows(self, locations: Iterable[str]) -> bool:
        return all(covers(self.may_load, location) for location in locations)


class LivingWorkers:
    """Reads a queue's heartbeats when first asked, and only once, however many jobs ask."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._by_queue: dict[str | None, list[WorkerInfo]] = {}
        self._made_at = time.monotonic()

    def on(self, queue: str | None) -> list[WorkerInfo]:
        """A queue's workers, or with None those of all queues."""
        with self._lock:
            if queue not in self._by_queue:
                self._by_queue[queue] = living(self._store, queue)
            return self._by_queue[queue]

    def is_stale(self) -> bool:
        """A large fleet's heartbeats are kept for longer, as each costs a read."""
        reads = sum(map(len, self._by_queue.values()))
        return time.monotonic() - self._made_at >= reads / _READS_A_SECOND


def headcount(store: Store, queue: str) -> int:
    """Count a queue's workers with one listing. Dead ones count until `sweep` removes them."""
    return sum(1 for entry in store.entries(f"{_FOLDER}{queue}/") if _KEY.fullmatch(entry.key))


def living(store: Store, queue: str | None = None) -> list[WorkerInfo]:
    """A worker whose heartbeat cannot be read is left out until it writes the next."""

    def read(entry: Entry) -> WorkerInfo | None:
        with suppress(UnknownFormat):
            info = WorkerInfo.read(store, entry.key)
            return info if info and info.key == entry.key and _is_fresh(info, entry) else None
        return None

    entries = store.entries(f"{_FOLDER}{queue}/" if queue else _FOLDER)
    return list(filter(None, store.map(read, entries)))


def sweep(store: Store, lease_seconds: float) -> None:
    """Delete the heartbeats of dead workers, and damaged ones."""
    for entry in store.entries(_FOLDER):
        if _KEY.fullmatch(entry.key) and abs(time.time() - entry.modified_at) > lease_seconds:
            with suppress(NewerFormat):
                with suppress(Damaged):
                    info = WorkerInfo.read(store, entry.key)
                    if info is None or _is_fresh(info, entry):
                        continue
                store.delete(entry.key)


def _is_fresh(info: WorkerInfo, entry: Entry) -> bool:
    """A heartbeat that is dated too far ahead is judged by the store's clock."""
    lifetime = info.until - info.seen_at
    if info.seen_at <= time.time() + lifetime:
        return time.time() < info.until
    return abs(time.time() - entry.modified_at) < lifetime
