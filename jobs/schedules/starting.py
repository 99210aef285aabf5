"""Starts a schedule's run, or one for each new checkpoint. Their ids make a repeat harmless."""

import hashlib
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from batchmill.jobs.client import Client
from batchmill.jobs.errors import JobConflict
from batchmill.jobs.evaluation.execution import each, queued
from batchmill.jobs.evaluation.suites.plan import make_plan
from batchmill.jobs.evaluation.suites.suite import Suite, load_suite
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import PREVIOUS_RUN, JobOptions
from batchmill.jobs.reuse import earlier
from batchmill.jobs.schedules.registry import Firing, Schedule
from batchmill.jobs.state import catalog
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import verified
from batchmill.jobs.streams import Hashed, chunks_of
from batchmill.jobs.submit import sources, submission

_NOTES_KEPT = 20


class Started(NamedTuple):
    runs: list[Firing]  # oldest first
    notes: list[str] | None = None  # on the checkpoints that get no run


def start(client: Client, schedule: Schedule, firing: Firing) -> Started:
    store, run_id = client.store, firing.id
    if queued.exists(store, run_id) or catalog.find(store, run_id):
        return Started([firing])
    suite = suite_of(schedule) if schedule.kind == "suite" else None
    if suite and suite.watched:
        return _start_each(client, schedule, firing, suite)
    with suppress(JobConflict):  # another tick was quicker, and read other data
        if suite:
            plan = make_plan(suite, partial(files_at, store, schedule))
            queued.submit(client, plan, run_id, schedule.name)
        else:
            _submit_input(client, schedule, run_id)
    return Started([firing])


def files_at(store: Store, schedule: Schedule, address: str) -> list[InputFile]:
    """What is in S3 now, or the copy of a local file that was made for the schedule."""
    if address in schedule.copies:
        return [_copy(store, schedule, key, name) for name, key in schedule.copies[address].items()]
    return sources.input_files(address)


def suite_of(schedule: Schedule) -> Suite:
    return Suite.model_validate(schedule.suite) if schedule.suite else load_suite(schedule.source)


def _start_each(client: Client, schedule: Schedule, firing: Firing, suite: Suite) -> Started:
    found = each.survey(client.store, suite)
    run_ids = [  # those that a tick started for this firing before it died
        run.id
        for run in found.under_way
        if run.schedule == schedule.name and run.created_at >= firing.due_at
    ]
    if found.due:  # else the data need not be read
        plan = make_plan(suite, partial(files_at, client.store, schedule))
        run_ids += each.submit(client, plan, found, schedule.name)
    runs = [
        Firing(id=run_id, due_at=firing.due_at, missed=0 if place else firing.missed)
        for place, run_id in enumerate(run_ids)
    ]
    return Started(runs, found.notes()[-_NOTES_KEPT:] or None)


def _copy(store: Store, schedule: Schedule, key: str, name: str) -> InputFile:
    file, expected = sources.stored_file(store, key, name), schedule.checksums.get(key, "")
    return InputFile(name, lambda: verified(file.open(), expected, f"{store.address}/{key}"))


def _submit_input(client: Client, schedule: Schedule, job_id: str) -> None:
    """Submit a copy of the input, so that the manifest's digest is of the very bytes that ran."""
    digest, copies = hashlib.sha256(), []
    with tempfile.TemporaryDirectory(prefix="batchmill-") as folder:
        for number, file in enumerate(files_at(client.store, schedule, schedule.source)):
            path = Path(folder, str(number))
            with closing(Hashed(file.open(), digest.update)) as source, path.open("wb") as copy:
                copy.writelines(chunks_of(source))
            copies.append(sources.input_files(path)[0]._replace(name=file.name))
        origin = {
            "via": "schedule",
            "schedule": schedule.name,
            "input": schedule.source,
            "input_sha256": digest.hexdigest(),
        }
        options = schedule.options or JobOptions()
        history = earlier.in_store(client.store, ids_to_reuse(schedule, options.reuse))
        submission.submit(client, copies, job_id, options, origin, history=history)


def ids_to_reuse(schedule: Schedule, reuse: str | None) -> list[str]:
    """A job that has since been deleted is passed over, so that the schedule goes on."""
    if reuse == PREVIOUS_RUN:
        return [run.id for run in schedule.runs if run.outcome == "started"]
    return [reuse] if reuse else []
