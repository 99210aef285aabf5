"""Finds the jobs whose answers a new one may take."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from batchmill.jobs import logs
from batchmill.jobs.errors import InputRefused, JobNotFound, UnknownFormat
from batchmill.jobs.launch import PREVIOUS, STATE_FOLDER
from batchmill.jobs.options import PREVIOUS_RUN, located
from batchmill.jobs.records import LOAD_FAILURES, RETRYABLE
from batchmill.jobs.state import catalog
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.manifest import final_manifest
from batchmill.jobs.store import Store, open_store


class EarlierJob(NamedTuple):
    store: Store
    job: Job
    needs_same_fingerprint: bool = False  # as when nobody has asked for its answers

    def has_run_every_line(self) -> bool:
        with suppress(UnknownFormat):
            if not self.job.options.limit and (manifest := final_manifest(self.store, self.job.id)):
                return (RETRYABLE | LOAD_FAILURES).isdisjoint(manifest.error_counts)
        return False


def named(store: Store | None, name: str, *, may_be_folder: bool) -> list[EarlierJob]:
    """What `--reuse` names: a job in the store, or else the folder of a `run`."""
    if store and (job := catalog.find(store, name)):
        return [EarlierJob(store, job)]
    folder = Path(located(name))
    if may_be_folder and folder.is_absolute() and (folder / STATE_FOLDER).is_dir():
        return in_folder(folder)
    if name == PREVIOUS_RUN:
        raise InputRefused(f"--reuse {PREVIOUS_RUN} is for schedules: name a job here.")
    why = "this store has no such job" if store else "no store is set (BATCHMILL_STORE)"
    if may_be_folder:
        why += f", and it is not the --out of a `run` that still has its {STATE_FOLDER} folder"
    raise InputRefused(f"Cannot reuse {name[:200]!r}: {why}.")


def in_folder(out: Path) -> list[EarlierJob]:
    """The job in a folder of `run`, and then those that it has set aside, newest first."""

    def newest_first(pattern: str) -> list[EarlierJob]:
        found: list[EarlierJob] = []
        for path in out.absolute().glob(f"{pattern}{STATE_FOLDER}/jobs/*/"):
            found += in_store(open_store(str(path.parents[1])), [path.name])
        return sorted(found, key=lambda earlier: -earlier.job.created_at)

    return newest_first("") + newest_first(f"{PREVIOUS}/*/")


def in_store(store: Store, ids: Iterable[str]) -> Iterator[EarlierJob]:
    """Those of the jobs that are still there, and can be read."""
    for job_id in ids:
        try:
            yield EarlierJob(store, catalog.load(store, job_id))
        except JobNotFound:
            pass
        except UnknownFormat as error:
            logs.warning("not_reused", f"{error} Its answers are not reused.", job=job_id)
