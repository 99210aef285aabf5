"""Finds what cannot be read in a store, for `doctor` and the dashboard."""

from collections.abc import Iterator
from typing import NamedTuple

from batchmill.jobs import catalog
from batchmill.jobs.errors import JobNotFound, NewerFormat, UnknownFormat
from batchmill.jobs.ledger import Ledger
from batchmill.jobs.store import Store


class Finding(NamedTuple):
    kind: str  # job, schedule, evaluation, upload, rejection or clean-up
    name: str
    message: str
    is_newer: bool = False  # a later release wrote it, which is no damage


def find_damage(store: Store, *, thorough: bool = False) -> Iterator[Finding]:
    for listing, _ in catalog.active(store):
        try:
            if job := catalog.resolve(store, listing):
                Ledger(store, job).survey()
        except JobNotFound:
            pass
        except UnknownFormat as error:
            yield Finding("job", listing.id, str(error), isinstance(error, NewerFormat))
