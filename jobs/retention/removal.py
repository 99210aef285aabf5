"""Removes one thing. A mark in the store comes first and goes last, so a crash orphans nothing.

Each step is safe to repeat, and the first takes the thing out of sight.
"""

import re
from contextlib import suppress

from batchmill.jobs.errors import StoreError, StoreUnavailable, UnknownFormat
from batchmill.jobs.evaluation.execution import queued
from batchmill.jobs.evaluation.reports import runs
from batchmill.jobs.files import uploads
from batchmill.jobs.options import is_name
from batchmill.jobs.retention import MARKS
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.catalog import Listing
from batchmill.jobs.state.job import work_folder
from batchmill.jobs.store import Store

_JOB = re.compile(r"job/([^/]+)/([0-9]{13})-([0-9a-f]{12})-([^/]+)")
_REPORT = re.compile(r"report/([0-9]{13}-([^/]+))")
_UPLOAD = re.compile(r"upload/([^/]+)")


def job_mark(job: Listing) -> str:
    return f"job/{job.queue}/{round(job.created_at * 1000):013d}-{job.token}-{job.id}"


def report_mark(cursor: str) -> str:
    return f"report/{cursor}"


def upload_mark(file_id: str) -> str:
    return f"upload/{file_id}"


def remove(store: Store, mark: str) -> None:
    store.put(MARKS + mark, b"")
    _finish(store, mark)


def finish_all(store: Store) -> list[str]:
    """Complete the removals that were cut short. Returns the troubles of those that still fail."""
    troubles = []
    for entry in store.entries(MARKS):
        try:
            _finish(store, entry.key.removeprefix(MARKS))
        except StoreUnavailable:
            raise
        except (StoreError, UnknownFormat) as error:
            troubles.append(str(error))
    return troubles


def _finish(store: Store, mark: str) -> None:
    if (job := _JOB.fullmatch(mark)) and is_name(job[4]):
        _remove_job(store, Listing(job[1], int(job[2]) / 1000, job[3], job[4]))
    elif (report := _REPORT.fullmatch(mark)) and is_name(report[2]):
        _remove_report(store, report[1], report[2])
    elif (upload := _UPLOAD.fullmatch(mark)) and (position := uploads.position_of(upload[1])):
        store.delete(uploads.metadata_key(position))
        store.delete(uploads.content_key(upload[1]))
    else:
        return  # a stray object, which is not ours to delete
    store.delete(MARKS + mark)


def _remove_job(store: Store, listing: Listing) -> None:
    """The state goes before the job is listed as active, or a tick would announce its end again."""
    transitions.delete(store, listing.id, listing.token)
    if job := catalog.resolve(store, listing):
        catalog.delete(store, job)
    else:
        catalog.discard(store, listing)
    store.delete_empty_parents(work_folder(listing.id, listing.token))
    store.delete_empty_parents(listing.created_key)


def _remove_report(store: Store, cursor: str, run_id: str) -> None:
    store.delete(runs.index_key_at(cursor))
    is_active, report = runs.is_active(store, run_id), None
    with suppress(UnknownFormat):
        report = runs.report(store, run_id)
    if is_active or (report and report.summary().cursor != cursor):
        return  # a new run has taken the id since a crash
    folder = runs.folder_of(run_id)
    store.delete(folder + runs.PAGE)  # first, as such a run would not overwrite it
    store.delete(folder + runs.REPORT)
    store.delete_folder(folder + runs.ITEMS)
    for key in list(queued.plan_keys(store, run_id)):  # any other file there is a user's
        store.delete(key)
    store.delete_empty_parents(folder + runs.REPORT)
