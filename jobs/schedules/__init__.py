"""Cron schedules. They live in the store, and `tick` fires them.

Only what every tick needs is here, as the rest is slow to import.
"""

from batchmill.jobs.options import is_name
from batchmill.jobs.store import Store

FOLDER = "schedules/entries/"


def names(store: Store) -> list[str]:
    keys = (entry.key.removeprefix(FOLDER) for entry in store.entries(FOLDER))
    stems = (key.removesuffix(".json") for key in keys if key.endswith(".json"))
    return sorted(filter(is_name, stems))
