"""The finished runs that a run under way, or a suite's next one, may be compared with."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from batchmill.jobs.errors import Damaged
from batchmill.jobs.evaluation.checkpoints import folders
from batchmill.jobs.evaluation.reports import history, ledger, runs
from batchmill.jobs.evaluation.reports.report import PastRun, RunSummary
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.evaluation.suites.suite import BEST, NONE, PREVIOUS, Suite
from batchmill.jobs.store import Store

Reasons = dict[str, str]  # why each thing must stay, by its id


class _Rule(NamedTuple):
    """How a run chose its baseline."""

    named: str | None
    max_failed: float


class Baselines:
    """Reports are large and never change, so one pass reads each of them once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rules: dict[tuple[str, float], _Rule | None] = {}

    def of_history(self, suite: str) -> Reasons:
        """A suite's file may lie on any machine, so its stored reports stand in for it."""
        past, reasons = self._readable(history.read(self._store, suite)), Reasons()
        rules = {rule for run in past if (rule := self._rule_of(run))}
        for max_failed in {rule.max_failed for rule in rules}:
            reasons |= _chosen(suite, past, max_failed)
        for rule in rules:
            reasons |= _named(suite, rule.named)
        return reasons | {run.id: f"it is the latest run of {suite}" for run in past[-1:]}

    def of_runs(self, suite: Suite, starts: Sequence[RunSummary]) -> Reasons:
        reasons = Reasons()
        for past, _ in history.around_each(self._store, suite.name, starts):
            reasons |= _chosen(suite.name, self._readable(past), suite.baseline.max_failed)
        return reasons | _named(suite.name, suite.baseline.run)

    def of_schedule(self, suite: Suite) -> Reasons:
        """A checkpoint that is scored late will be compared with the steps before its own."""
        checkpoints: list[Checkpoint] = []
        if suite.watched and (pattern := suite.models[suite.watched].each):
            done = ledger.Ledger(self._store, suite.name)
            addresses = folders.matching(folders.tree_of(pattern), pattern)
            matched = (Checkpoint.at(pattern, address) for address in addresses)
            checkpoints = [it for it in matched if not done.is_scored(it)]
        start = RunSummary(id="", suite=suite.name, created_at=time.time(), models=[], tasks=[])
        late = [start.model_copy(update={"checkpoint": it}) for it in checkpoints]
        return self.of_runs(suite, [start, *late])

    def _readable(self, past: Sequence[PastRun]) -> list[PastRun]:
        rules = self._store.map(self._rule_of, past)
        return [run for run, rule in zip(past, rules, strict=True) if rule]

    def _rule_of(self, run: PastRun) -> _Rule | None:
        """None if the report is gone, or damaged, so that no run could be compared with it."""
        key = run.id, run.created_at
        if key not in self._rules:
            report = None
            with suppress(Damaged):
                report = runs.report(self._store, run.id)
            self._rules[key] = _Rule(report.named_baseline, report.max_failed) if report else None
        return self._rules[key]


def _named(suite: str, run_id: str | None) -> Reasons:
    if run_id is None or run_id in (PREVIOUS, BEST, NONE):
        return {}
    return {run_id: f"{suite} names it as its baseline"}


def _chosen(suite: str, past: Sequence[PastRun], max_failed: float) -> Reasons:
    run_ids = history.next_baselines(past, max_failed)
    return dict.fromkeys(run_ids, f"it is a previous or best run of {suite}")
