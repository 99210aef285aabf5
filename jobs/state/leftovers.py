"""Folders that the store refused to delete. Each is listed for `tick`, so that no job waits."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from batchmill.jobs import logs
from batchmill.jobs.errors import StoreError
from batchmill.jobs.options import is_name
from batchmill.jobs.state.job import work_folder
from batchmill.jobs.store import Store

_FOLDER = "index/leftovers/"
_KEY = re.compile(rf"{_FOLDER}(work|records)-([0-9a-f]{{12}})-(.+)")


class Leftover(NamedTuple):
    part: str
    token: str
    job_id: str

    @property
    def key(self) -> str:
        return _FOLDER + "-".join(self)

    @property
    def folder(self) -> str:
        return work_folder(self.job_id, self.token) + ("records/" if self.part == "records" else "")


def remove(store: Store, job_id: str, token: str, part: Literal["work", "records"]) -> None:
    """Delete a submission's work, or only its records, now or later."""
    leftover = Leftover(part, token, job_id)
    try:
        store.delete_folder(leftover.folder)
    except StoreError as error:
        store.put(leftover.key, b"")
        _warn(leftover, error)


def pending(store: Store) -> Iterator[Leftover]:
    for entry in store.entries(_FOLDER):
        if (key := _KEY.fullmatch(entry.key)) and is_name(key[3]):
            yield Leftover(*key.groups())


def sweep(store: Store) -> None:
    for leftover in pending(store):
        try:
            store.delete_folder(leftover.folder)
            store.delete(leftover.key)
        except StoreError as error:
            _warn(leftover, error)


def _warn(leftover: Leftover, error: StoreError) -> None:
    logs.warning("clean_up_delayed", f"{error} A tick will try again.", job=leftover.job_id)
