"""A suite with `each`: one run for every whole checkpoint that has had none.

A run's id follows from its checkpoint, so processes that start it at once start the same run. It
enters the ledger before it leaves the active index, so it is always in one of the two.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from batchmill.jobs.client import Client
from batchmill.jobs.errors import JobConflict, UnknownFormat
from batchmill.jobs.evaluation import unfinished
from batchmill.jobs.evaluation.checkpoints import folders
from batchmill.jobs.evaluation.checkpoints.wholeness import Contents
from batchmill.jobs.evaluation.execution import conclusion, local, queued
from batchmill.jobs.evaluation.reports import ledger, runs
from batchmill.jobs.evaluation.reports.report import RunSummary
from batchmill.jobs.evaluation.suites.models import Checkpoint
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.evaluation.suites.suite import Suite
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest

_NAME_IN_ID = 36  # characters; with a suite's name and a judge's suffix, the id stays valid


@dataclass
class Survey:
    """Where a suite's checkpoints stand. All are in step order."""

    pattern: str
    matched: int
    under_way: list[RunSummary]
    due: dict[str, Checkpoint] = field(default_factory=dict)  # by the id of the run it is to get
    passed_over: dict[str, str] = field(default_factory=dict)  # what it lacks, by name

    def notes(self) -> list[str]:
        """Why checkpoints that a user may expect get no run."""
        if not self.matched:
            return [f"No folder matches {self.pattern} yet."]
        return [f"Passed over {name}: {lack}." for name, lack in self.passed_over.items()]


def swapped(plan: Plan, swaps: Mapping[str, str]) -> Plan:
    """The plan with other models. One that `each` matches still counts as that checkpoint."""
    suite, checkpoint = plan.suite, None
    if (name := suite.watched) and name in swaps and (pattern := suite.models[name].each):
        address = swaps[name].rstrip("/")
        checkpoint = Checkpoint.at(pattern, address) if folders.is_match(address, pattern) else None
    return plan.with_models(swaps, checkpoint)


def survey(store: Store, suite: Suite) -> Survey:
    assert suite.watched
    model = suite.models[suite.watched]
    assert model.each
    tree = folders.tree_of(model.each)
    matched = [Checkpoint.at(model.each, it) for it in folders.matching(tree, model.each)]
    found = Survey(model.each, len(matched), _under_way(store, suite.name))
    taken = {run.checkpoint.address for run in found.under_way if run.checkpoint}
    done = ledger.Ledger(store, suite.name)  # read second, as a run may end meanwhile
    chats = any(getattr(task, "chat", False) for task in suite.tasks.values())
    settings = suite.model_dump_json()
    for checkpoint in sorted(matched, key=lambda checkpoint: checkpoint.order):
        if checkpoint.address in taken or done.is_scored(checkpoint):
            continue
        contents, failures = Contents(tree, checkpoint.address), done.failures(checkpoint)
        files = [(name, it.size, it.version) for name, it in sorted(contents.files.items())]
        checkpoint.version = digest([settings, repr(files)])
        if checkpoint.version in failures:
            lack: str | None = "its run failed, and neither it nor the suite has changed since"
        else:
            lack = contents.lack(model.base is not None, chats, model.settle)
        if lack:
            found.passed_over[checkpoint.name] = lack
        else:
            found.due[_run_id(suite.name, checkpoint, len(failures))] = checkpoint
    return found


def submit(client: Client, plan: Plan, found: Survey, schedule: str | None = None) -> Iterator[str]:
    """Queue the runs that are due, and yield their ids. Each is scored after the one before it."""
    started = {run.id: run.checkpoint for run in found.under_way if run.checkpoint}
    for run_id, checkpoint in found.due.items():
        earlier = {id: other.order for id, other in started.items() if other.precedes(checkpoint)}
        after = max(earlier, key=earlier.__getitem__, default=None)
        if not _is_taken(client, plan.suite.name, run_id, checkpoint):
            try:
                queued.submit(client, plan.of_checkpoint(checkpoint), run_id, schedule, after)
            except JobConflict:
                if not queued.exists(client.store, run_id):  # else another process was quicker
                    raise
        started[run_id] = checkpoint
        yield run_id


def run_here(
    client: Client,
    plan: Plan,
    run_id: str,
    checkpoint: Checkpoint,
    machine: Mapping[str, Any],
    on_progress: Callable[[Manifest], None],
) -> bool:
    """Run one checkpoint that was due on this machine. Returns whether it has a report now."""
    with local.lock(client.store, plan.suite.name):
        if not _is_taken(client, plan.suite.name, run_id, checkpoint):
            local.run_locked(client, plan.of_checkpoint(checkpoint), machine, run_id, on_progress)
    return runs.report(client.store, run_id) is not None


def _is_taken(client: Client, suite: str, run_id: str, checkpoint: Checkpoint) -> bool:
    """Whether the run has begun since the survey, or had only its last steps left."""
    store = client.store
    if runs.is_active(store, run_id):
        return True
    if report := runs.report(store, run_id):
        if not ledger.has(store, report):  # a run on one machine died as it ended
            local.conclude(client, conclusion.publish(store, report))
        return True
    return ledger.is_scored(store, suite, checkpoint)


def _under_way(store: Store, suite: str) -> list[RunSummary]:
    """Every active run is read, as one that `--model` started may have any id."""

    def read(run_id: str) -> RunSummary | None:
        with suppress(UnknownFormat):  # `_is_taken` still finds it by its id
            active = queued.read_active_run(store, run_id)
            return active.start if active else None
        return None

    starts = filter(None, store.map(read, unfinished(store)))
    ours = [(it.checkpoint.order, it) for it in starts if it.suite == suite and it.checkpoint]
    return [start for _, start in sorted(ours, key=lambda pair: pair[0])]


def _run_id(suite: str, checkpoint: Checkpoint, failures: int) -> str:
    name = "-".join(re.findall(r"[A-Za-z0-9_]+", checkpoint.name))[-_NAME_IN_ID:]
    attempt = str(failures + 1) if failures else ""
    return "-".join(filter(None, [suite, name, digest(checkpoint.address)[:8], attempt]))
