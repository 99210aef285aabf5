"""A run on this machine, with no services. Only its report and outcomes go to the store."""

import heapq
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import orjson

from batchmill.jobs.client import Client
from batchmill.jobs.errors import Damaged, JobConflict
from batchmill.jobs.evaluation.execution import conclusion, queued
from batchmill.jobs.evaluation.suites.plan import Plan
from batchmill.jobs.launch import LocalRunner
from batchmill.jobs.local import previous
from batchmill.jobs.local.run import run_job
from batchmill.jobs.paths import cache_folder
from batchmill.jobs.state.job import ERRORS, OUTPUT
from batchmill.jobs.state.manifest import Manifest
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
    store = client.store
    start = queued.new_start(plan, run_id)
    check_store(store)
    conclusion.check_baseline(store, plan.suite)
    if queued.exists(store, start.id):
        raise JobConflict(f"The evaluation {start.id!r} exists already: choose another id.")

    name = f"{plan.suite.name}-{digest(os.fsencode(store.address).hex())}"
    folder = cache_folder() / "evaluations" / name
    with LocalRunner(folder, machine) as runner:
        manifest = run_job(runner, [inline_file(plan.requests())], plan.job_options(), on_progress)
        with (folder / OUTPUT).open("rb") as answers, (folder / ERRORS).open("rb") as failures:
            parsed = (map(orjson.loads, file) for file in (answers, failures))
            records = heapq.merge(*parsed, key=lambda record: record["line"])
            report = conclusion.score_run(store, start, plan, manifest, records)
        report = conclusion.publish(store, report)
        conclusion.announce(store, client.settings, report)
        previous.discard_current(folder)  # the next run must load the models afresh
    with suppress(Damaged):  # another event's trouble, which has been logged
        webhook.deliver(store, client.settings)
    webhook.finish_calls(lambda: False)
    return report.id
