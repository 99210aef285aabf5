"""Which checkpoints a suite has run. It outlasts the suite's bounded history, and its reports.

The keys alone say what is done, so one listing serves, and a damaged entry repeats no run.
"""

from collections import defaultdict
from contextlib import suppress

from batchmill.jobs.errors import UnknownFormat
from batchmill.jobs.evaluation.reports.report import PastRun, RunReport
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.store.versioned import Document

_SCORED = "scored"


class _Entry(Document):
    run: PastRun


class Ledger:
    """A suite's entries, as they were when it was read."""

    def __init__(self, store: Store, suite: str) -> None:
        self._marks: defaultdict[str, set[str]] = defaultdict(set)
        for entry in store.entries(_folder(suite)):
            address, _, mark = entry.key.removeprefix(_folder(suite)).partition("-")
            self._marks[address].add(mark)

    def is_scored(self, checkpoint: Checkpoint) -> bool:
        return _SCORED in self._marks[digest(checkpoint.address)]

    def failures(self, checkpoint: Checkpoint) -> set[str]:
        """A mark for each failed run: the checkpoint's `version`, if it would fail again."""
        return self._marks[digest(checkpoint.address)] - {_SCORED}


def record(store: Store, report: RunReport) -> None:
    if key := _key(report):
        store.put(key, _Entry(run=report.as_past()).encode())


def has(store: Store, report: RunReport) -> bool:
    key = _key(report)
    return key is not None and store.get(key) is not None


def is_scored(store: Store, suite: str, checkpoint: Checkpoint) -> bool:
    return store.get(f"{_folder(suite)}{digest(checkpoint.address)}-{_SCORED}") is not None


def scored_runs(store: Store, suite: str) -> list[PastRun]:
    """This reads an object for each checkpoint, so it is only for what the history has dropped."""

    def read(key: str) -> PastRun | None:
        with suppress(UnknownFormat):
            entry = _Entry.read(store, key)
            return entry.run if entry else None
        return None

    keys = [entry.key for entry in store.entries(_folder(suite)) if entry.key.endswith(_SCORED)]
    return list(filter(None, store.map(read, keys)))


def _key(report: RunReport) -> str | None:
    if not (checkpoint := report.checkpoint):
        return None
    mark = _SCORED if report.status == "completed" else checkpoint.version or digest(report.id)
    return f"{_folder(report.suite)}{digest(checkpoint.address)}-{mark}"


def _folder(suite: str) -> str:
    return f"index/evaluations/checkpoints/{suite}/"
