"""Inbox messages that could not become jobs, kept for a while with their reasons."""

import re
import time
from collections.abc import Iterator

from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.records import encodable
from batchmill.jobs.state.catalog import newest_first, time_of
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document

KEPT_DAYS = 30
_KEPT_BYTES = 64 << 10
_FOLDER = "rejected/"
_KEY = re.compile(rf"{_FOLDER}[0-9]{{13}}-[\w-]+\.json")


class Rejection(Document):
    id: str | None  # the job id that the message asked for, if it could be read
    received_at: float
    reason: str
    message: str  # its start, if it is long


def set_aside(
    store: Store, token: str, received_at: float, job_id: str | None, reason: str, message: bytes
) -> None:
    rejection = Rejection(
        id=job_id,
        received_at=received_at,
        reason=encodable(reason),
        message=message[:_KEPT_BYTES].decode(errors="replace"),
    )
    store.put(f"{_FOLDER}{newest_first(received_at)}-{token}.json", rejection.encode())


def keys(store: Store, after: str = "") -> Iterator[str]:
    """The keys of the rejections, newest first."""
    return filter(_KEY.fullmatch, (entry.key for entry in store.entries(_FOLDER, after)))


def recent(store: Store) -> Iterator[Rejection]:
    """The rejections, newest first. One that cannot be read says so as its reason."""
    for key in keys(store):
        try:
            rejection = Rejection.read(store, key)
        except UnknownFormat as error:
            received_at = time_of(key.removeprefix(_FOLDER).partition("-")[0])
            reason = f"Its reason is not known: {error}"
            rejection = Rejection(id=None, received_at=received_at, reason=reason, message="")
        if rejection:
            yield rejection


def sweep(store: Store) -> None:
    for key in keys(store, after=_FOLDER + newest_first(time.time() - KEPT_DAYS * 86_400)):
        store.delete(key)
