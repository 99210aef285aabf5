"""Evaluations: a suite becomes one ordinary job, and that job's records become a report.

Only what every tick needs is here, as the rest is slow to import.
"""

import re

from batchmill.jobs.options import is_name
from batchmill.jobs.store import Store

ACTIVE = "index/evaluations/active/"


def unfinished(store: Store) -> list[str]:
    """In natural order, so that one tick can score a whole row of checkpoints."""
    names = (entry.key.removeprefix(ACTIVE) for entry in store.entries(ACTIVE))
    return sorted(filter(is_name, names), key=natural_key)


def natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Sorts the numbers in names by their values: checkpoint-900 comes before checkpoint-1000."""
    parts = enumerate(re.split(r"0*([0-9]+)", name))
    return [(len(part) if place % 2 else 0, part) for place, part in parts], name
