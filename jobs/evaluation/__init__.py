"""Evaluations: a suite becomes one ordinary job, and that job's records become a report.

Only what every tick needs is here, as the rest is slow to import.
"""

from batchmill.jobs.options import is_name
from batchmill.jobs.store import Store

ACTIVE = "index/evaluations/active/"


def unfinished(store: Store) -> list[str]:
    names = (entry.key.removeprefix(ACTIVE) for entry in store.entries(ACTIVE))
    return list(filter(is_name, names))
