"""Who is working: each worker keeps a note in the store while it lives."""

import time

from pydantic import Field

from batchmill.jobs.documents import Document
from batchmill.jobs.store import Store

_FOLDER = "workers/"


class WorkerInfo(Document):
    name: str
    queue: str
    started_at: float
    seen_at: float
    until: float  # without a newer note by then, it is taken for dead
    model: str | None
    device: str | None
    jobs: list[str]
    shards: int
    lines: int  # recorded since it started
    completion_tokens: int
    may_load: tuple[str, ...] = ("*",)  # its BATCHMILL_MODELS
    warnings: list[str] = Field(default_factory=list)  # why it is slow, or refuses to be

    @property
    def key(self) -> str:
        return f"{_FOLDER}{self.queue}/{self.name}"


def headcount(store: Store, queue: str) -> int:
    """Quick, and too high until `sweep` has seen to the dead."""
    return sum(1 for _ in store.entries(f"{_FOLDER}{queue}/"))


def living(store: Store, queue: str | None = None) -> list[WorkerInfo]:
    entries = store.entries(f"{_FOLDER}{queue}/" if queue else _FOLDER)
    notes = store.map(lambda entry: WorkerInfo.read(store, entry.key), entries)
    return [note for note in notes if note and note.until > time.time()]


def sweep(store: Store, lease_seconds: float) -> None:
    for entry in store.entries(_FOLDER):
        if entry.modified_at < time.time() - lease_seconds:
            worker = WorkerInfo.read(store, entry.key)
            if worker and worker.until < time.time():
                store.delete(entry.key)
