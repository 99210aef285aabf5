"""An index of the times at which files may expire, so that a sweep reads no other files."""

import re
from collections.abc import Iterator

from batchmill.jobs.store import Store

_FOLDER = "files/expiring/"
_KEY = re.compile(rf"{_FOLDER}([0-9]{{11}})-(.+)")


def add(store: Store, file_id: str, at: float) -> None:
    store.put(f"{_FOLDER}{int(at) + 1:011d}-{file_id}", b"")


def entries(store: Store) -> Iterator[tuple[int, str, str]]:
    """Each entry's time, file id and key, the earliest first."""
    for entry in store.entries(_FOLDER):
        if key := _KEY.fullmatch(entry.key):
            yield int(key[1]), key[2], entry.key
