"""The finished runs that a run under way, or a suite's next one, may be compared with."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

from batchmill.jobs.errors import Damaged
from batchmill.jobs.evaluation.checkpoints import folders
from batchmill.jobs.evaluation.reports import history, ledger, runs
from batchmill.jobs.evaluation.reports.report import PastRun, RunSummary
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.evaluation.suites.suite import BEST, NONE, PREVIOUS, Suite
from batchmill.jobs.store import Store


class Baselines:
    def __init__(self, store: Store) -> None:
        self.reasons: dict[str, str] = {}  # by the run's id
        self._store = store
        self._has_report = cache(partial(_has_report, store))

    def add_history(self, suite: str) -> None:
        """A suite's file may lie on any machine, so its recent reports speak for it."""
        past, tolerances = history.read(self._store, suite), set()
        for run in reversed(past):
            with suppress(Damaged):
                if report := runs.report(self._store, run.id):
                    if not tolerances:
                        self.reasons[run.id] = f"it is the latest run of {suite}"
                    tolerances.add(report.max_failed)
                    self._add_named(suite, report.named_baseline)
        for max_failed in tolerances:
            self._add_chosen(suite, past, max_failed)

    def add_run(self, suite: Suite, start: RunSummary) -> None:
        self._add_named(suite.name, suite.baseline.run)
        past, _ = history.around(self._store, start)
        self._add_chosen(suite.name, past, suite.baseline.max_failed)

    def add_schedule(self, suite: Suite) -> None:
        """A checkpoint that is scored late will be compared with the steps before its own."""
        start = RunSummary(id="", suite=suite.name, created_at=time.time(), models=[], tasks=[])
        self.add_run(suite, start)
        if suite.watched and (pattern := suite.models[suite.watched].each):
            done = ledger.Ledger(self._store, suite.name)
            for address in folders.matching(folders.tree_of(pattern), pattern):
                start.checkpoint = Checkpoint.at(pattern, address)
                if not done.is_scored(start.checkpoint):
                    self.add_run(suite, start)

    def _add_named(self, suite: str, run_id: str | None) -> None:
        if run_id and run_id not in (PREVIOUS, BEST, NONE):
            self.reasons[run_id] = f"{suite} names it as its baseline"

    def _add_chosen(self, suite: str, past: Sequence[PastRun], max_failed: float) -> None:
        readable = [run for run in past if self._has_report(run.id)]
        for run_id in history.next_baselines(readable, max_failed):
            self.reasons.setdefault(run_id, f"it is a previous or best run of {suite}")


def _has_report(store: Store, run_id: str) -> bool:
    with suppress(Damaged):
        return runs.report(store, run_id) is not None
    return False
