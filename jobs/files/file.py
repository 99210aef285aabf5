"""What the Files API knows of a file, whether it is an upload or a job's result."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, Literal, NamedTuple, TypeVar

from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import verified

_READS_AT_ONCE = 64

Name = TypeVar("Name")


class Position(NamedTuple):
    """Where a file stands in a listing. It serves as the cursor between pages."""

    created_ms: int
    token: str
    kind: str = ""  # of a result file: output or errors

    @property
    def sort_key(self) -> tuple[int, str, str]:
        """Sorts the newest first, as the store's keys do."""
        return -self.created_ms, self.token, self.kind


class File(NamedTuple):
    id: str
    purpose: Literal["batch", "batch_output"]
    filename: str
    bytes: int
    expires_at: float | None
    key: str  # of its content
    position: Position
    checksum: str  # only its length, if an earlier release stored it

    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at

    def open(self, store: Store) -> BinaryIO | None:
        """The stream raises Damaged at its end if the content has changed since it was stored."""
        stream = store.open(self.key)
        return stream and verified(stream, self.checksum, f"{store.address}/{self.key}")


def read_ahead(
    store: Store, names: Iterator[Name], read: Callable[[Name], Iterable[File]]
) -> Iterator[File]:
    """Read files in parallel batches, and skip those that are damaged or of a newer format."""

    def read_known(name: Name) -> list[File]:
        with suppress(UnknownFormat):
            return list(read(name))
        return []

    count = 2  # batches start small, so that a short page reads little ahead
    while batch := list(islice(names, count)):
        count = min(2 * count, _READS_AT_ONCE)
        for files in store.map(read_known, batch):
            yield from files
