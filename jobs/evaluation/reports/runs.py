"""The keys of runs in the store, and their readers. None of them scans all finished runs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel

from batchmill.jobs.errors import BatchmillError, Damaged, UnknownFormat
from batchmill.jobs.evaluation import ACTIVE
from batchmill.jobs.evaluation.reports.report import RunReport, RunSummary
from batchmill.jobs.evaluation.suites.tasks import Measure, Sample
from batchmill.jobs.local import previous
from batchmill.jobs.options import UNLESS_NONE, is_name
from batchmill.jobs.store import Store
from batchmill.jobs.store.folder import FolderStore
from batchmill.jobs.store.versioned import CheckedDocument

REPORT, PAGE, ITEMS = "report.json", "report.html", "items/"
_CREATED = "index/evaluations/created/"


class RunNotFound(BatchmillError):
    def __init__(self, store: Store, run_id: str) -> None:
        super().__init__(f"There is no evaluation {run_id[:140]!r} in {store.address}.")


class Outcome(BaseModel):
    """One model's answer to one item."""

    key: str
    row_key: str
    prompt: str  # without the instructions and examples
    expected: str
    answer: str
    error: str | None  # the code, if the request failed
    measures: dict[str, Measure]  # by metric
    samples: Annotated[list[Sample] | None, UNLESS_NONE] = None  # if several, or a judge's


class Outcomes(CheckedDocument):
    items: list[Outcome]


class Run(NamedTuple):
    """A finished run: in a store, or copied into a folder."""

    store: Store
    folder: str
    report: RunReport

    def outcomes(self, model: str, task: str) -> list[Outcome]:
        key = self.folder + outcomes_name(model, task)
        if found := Outcomes.read(self.store, key):
            return found.items
        raise Damaged(f"{self.store.address}/{key} is missing.")

    def move_other_report(self, folder: Path) -> list[Path]:
        """A report in `folder` that the store lacks may be the only copy, so it moves aside."""
        names, owner = [PAGE, REPORT], None
        with suppress(UnknownFormat):
            if other := in_folder(str(folder / REPORT)):
                if report(self.store, other.report.id) == other.report:
                    return []
                items = other.outcome_names()
                names[:0] = [name for name in items if all(map(is_name, name.split("/")))]
                owner = other.report.id if is_name(other.report.id) else None
        return list(previous.move_files(folder, names, owner))

    def outcome_names(self) -> list[str]:
        return [outcomes_name(result.model, result.task) for result in self.report.results]

    def copied_to(self, folder: Path) -> "Run":
        target = FolderStore(str(folder))
        target.delete(REPORT)
        for name in [*self.outcome_names(), PAGE]:
            if found := self.store.get(self.folder + name):
                target.put(name, found.data)
        target.put(REPORT, self.report.encode())
        return Run(target, "", self.report)


def folder_of(run_id: str) -> str:
    return f"evaluations/{run_id}/"


def outcomes_name(model: str, task: str) -> str:
    return f"{ITEMS}{model}/{task}.json"


def index_key(summary: RunSummary) -> str:
    return index_key_at(summary.cursor)


def index_key_at(cursor: str) -> str:
    return _CREATED + cursor


def recent(store: Store, after: str = "") -> Iterator[RunSummary]:
    """Yield runs lazily, newest first, starting past the one whose cursor is `after`."""
    entries = store.entries(_CREATED, _CREATED + after if after else "")
    while some := list(islice(entries, 8)):
        yield from filter(None, store.map(lambda entry: _summary_at(store, entry.key), some))


def _summary_at(store: Store, key: str) -> RunSummary | None:
    """Read an index entry. A damaged one is rebuilt from its run's report, once there is one."""

    def rebuild() -> RunSummary:
        found = report(store, key.removeprefix(_CREATED).partition("-")[2])
        if found is None or index_key(found.summary()) != key:
            raise Damaged(f"{store.address}/{key} is damaged.")
        return found.summary()

    with suppress(UnknownFormat):
        summary = RunSummary.read(store, key, rebuild)
        return summary if summary and index_key(summary) == key else None
    return None


def report(store: Store, run_id: str) -> RunReport | None:
    return RunReport.read(store, folder_of(run_id) + REPORT) if is_name(run_id) else None


def find(store: Store, run_id: str) -> Run | None:
    found = report(store, run_id)
    return Run(store, folder_of(run_id), found) if found else None


def load(store: Store, run_id: str) -> Run:
    was_active = is_active(store, run_id)  # asked first, as the run may end meanwhile
    if run := find(store, run_id):
        return run
    if was_active:
        raise BatchmillError(f"{run_id} has not ended: see `batchmill report {run_id} --wait`.")
    raise RunNotFound(store, run_id)


def in_folder(path: str) -> Run | None:
    """Open a run that `--out` copied, given its folder or its report.json."""
    folder = os.path.expanduser(path).removesuffix(REPORT) or "."  # noqa: PTH111
    if not os.path.isfile(f"{folder}/{REPORT}"):  # noqa: PTH113 (os.path never raises)
        return None
    store = FolderStore(folder)
    found = RunReport.read(store, REPORT)
    return Run(store, "", found) if found else None


def is_active(store: Store, run_id: str) -> bool:
    return is_name(run_id) and store.get(ACTIVE + run_id) is not None
