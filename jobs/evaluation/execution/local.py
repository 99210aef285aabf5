"""A run on this machine, with no services. Only its report and outcomes go to the store."""

import fcntl
import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from batchmill.jobs.client import Client
from batchmill.jobs.errors import BatchmillError, Damaged, JobConflict
from batchmill.jobs.evaluation.execution import conclusion, queued
from batchmill.jobs.evaluation.execution.conclusion import EndedJob
from batchmill.jobs.evaluation.reports import grading, runs
from batchmill.jobs.evaluation.reports.report import RunReport
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.launch import LocalRunner
from batchmill.jobs.local import previous
from batchmill.jobs.local.run import run_job
from batchmill.jobs.paths import cache_folder
from batchmill.jobs.records import Record
from batchmill.jobs.state.job import ERRORS, OUTPUT
from batchmill.jobs.state.manifest import Manifest
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import digest
from batchmill.jobs.store.versioned import check_store
from batchmill.jobs.submit.objects import inline_file
from batchmill.jobs.webhooks import webhook


def run_here(
    client: Client,
    plan: Plan,
    machine: Mapping[str, Any],
    run_id: str | None,
    on_progress: Callable[[Manifest], None],
) -> str:
    """Run a plan, and return the run's id. After an interruption, the same call resumes the job."""
    with lock(client.store, plan.suite.name):
        return run_locked(client, plan, machine, run_id, on_progress)


@contextmanager
def lock(store: Store, suite: str) -> Iterator[None]:
    """Keep other runs out of a suite's folders, between its two jobs as well."""
    folder = _folder(store, suite)
    with ExitStack() as held:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(Path(f"{folder}.lock").open("a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchmillError(f"Another `batchmill eval` is running {suite} here.") from None
        except OSError as error:
            raise BatchmillError(f"Cannot write to {folder}: {error.strerror}.") from None
        yield


def run_locked(
    client: Client,
    plan: Plan,
    machine: Mapping[str, Any],
    run_id: str | None,
    on_progress: Callable[[Manifest], None],
) -> str:
    """As `run_here`, for a caller that holds the `lock`."""
    store = client.store
    start = queued.new_start(plan, run_id)
    check_store(store)
    conclusion.check_baseline(store, plan.suite)
    if queued.exists(store, start.id):
        raise JobConflict(f"The evaluation {start.id!r} exists already: choose another id.")

    folder = _folder(store, plan.suite.name)
    judges_folder, grades = Path(f"{folder}.judge"), None
    with LocalRunner(folder, machine) as runner:
        manifest = run_job(runner, [inline_file(plan.requests())], plan.job_options(), on_progress)
    if conclusion.needs_judge(plan, EndedJob(manifest, _records(folder))):
        requests = [inline_file(grading.requests(plan, _records(folder)))]
        with LocalRunner(judges_folder, machine) as runner:
            judged = run_job(runner, requests, plan.judge_options(), on_progress)
        grades = EndedJob(judged, _records(judges_folder))
    report = runs.report(store, start.id)  # another machine may have scored this checkpoint
    answers = EndedJob(manifest, _records(folder))
    report = report or conclusion.score_run(store, start, plan, answers, grades)
    report = conclusion.publish(store, report)
    for used in (folder, judges_folder):
        previous.discard_current(used)  # the next run must load the models afresh
    conclude(client, report)
    return report.id


def conclude(client: Client, report: RunReport) -> None:
    conclusion.announce(client.store, client.settings, report)
    call_webhook(client)


def call_webhook(client: Client) -> None:
    """No tick follows a run on this machine, so it sends the waiting events itself."""
    with suppress(Damaged):  # another event's trouble, which has been logged
        webhook.deliver(client.store, client.settings)
    webhook.finish_calls(lambda: False)


def _folder(store: Store, suite: str) -> Path:
    return cache_folder() / "evaluations" / f"{suite}-{digest(os.fsencode(store.address).hex())}"


def _records(folder: Path) -> Iterator[Record]:
    with (folder / OUTPUT).open("rb") as answers, (folder / ERRORS).open("rb") as failures:
        parsed = (map(orjson.loads, file) for file in (answers, failures))
        yield from heapq.merge(*parsed, key=lambda record: record["line"])
