"""The Python client. The CLI, the inbox and the HTTP API all go through it."""

import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import orjson

from batchmill.jobs import catalog, logs, presence, rejections
from batchmill.jobs.assembly import assemble
from batchmill.jobs.documents import check_store, new_token
from batchmill.jobs.downloads import download_final, download_partial, open_result
from batchmill.jobs.errors import (
    JobNotFound,
    JobUnfinished,
    QueueUnavailable,
    StoreUnavailable,
    UnknownFormat,
    UsageError,
)
from batchmill.jobs.job import ERRORS, OUTPUT, Job, JobState
from batchmill.jobs.leases import MissingPiece
from batchmill.jobs.ledger import Ledger
from batchmill.jobs.manifest import Manifest, current_manifest, final_manifest
from batchmill.jobs.options import JobOptions, check_name
from batchmill.jobs.ordering import ordered_records
from batchmill.jobs.records import RETRYABLE, Record, Recorded
from batchmill.jobs.retry import stage_retry
from batchmill.jobs.settings import Settings
from batchmill.jobs.store import open_store

if TYPE_CHECKING:
    from batchmill.jobs.inputs import InputFile
    from batchmill.jobs.queue import Queues

Input = str | os.PathLike[str] | BinaryIO | Iterable[Mapping[str, Any] | str]
_PROGRESS_SECONDS = 2.0


class Client:
    """Submits jobs and reads their results. Safe to share between threads.

    `store` and `redis` default to BATCHMILL_STORE and BATCHMILL_REDIS. Failures are raised as
    subclasses of BatchmillError.
    """

    def __init__(self, store: str | os.PathLike[str] | None = None, redis: str | None = None):
        self.settings = Settings.load(store=store and os.fspath(store), redis=redis)
        if self.settings.store is None:
            raise UsageError("Name the store with BATCHMILL_STORE: a folder or s3://bucket/prefix.")
        self.store = open_store(self.settings.store)
        self._is_store_checked = False

    @cached_property
    def queues(self) -> "Queues | None":
        """Without Redis, workers find their work by polling the store."""
        if self.settings.redis is None:
            return None
        from batchmill.jobs.queue import Queues

        return Queues(self.settings.redis)

    def submit(
        self,
        input: Input,
        *,
        id: str | None = None,
        options: JobOptions | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> str:
        """Store and queue a job, and return its id. To repeat the call with an `id` is safe.

        `input` is a path, "-" or s3://…; an open binary file; or the requests themselves.
        """
        from batchmill.jobs.sources import files_of

        return self.submit_files(files_of(input), id=id, options=options, origin=origin)

    def submit_files(
        self,
        files: Sequence["InputFile"],
        *,
        id: str | None = None,
        options: JobOptions | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> str:
        """As `submit`, for callers within Batchmill that open the files themselves."""
        from batchmill.jobs.intake import stage

        job_id = self._prepare(id)
        job = stage(self.store, job_id, files, options or JobOptions(), dict(origin or {}))
        return self._launch(job)

    def status(self, id: str) -> Manifest:
        """The manifest as it stands."""
        return final_manifest(self.store, id) or self._progress(self._ledger(id))

    def jobs(self, after: str | None = None) -> Iterator[Manifest]:
        """Every job, newest first, starting beyond the one called `after`. Lazy."""

        def describe(entry: tuple[str, str]) -> Manifest | None:
            job_id, token = entry
            with suppress(JobNotFound, UnknownFormat):
                if catalog.load(self.store, job_id).token == token:
                    return self.status(job_id)
            return None

        entries = catalog.created(self.store, catalog.load(self.store, after) if after else None)
        while some := list(islice(entries, 8)):
            yield from filter(None, self.store.map(describe, some))

    def wait(
        self,
        id: str,
        *,
        timeout: float | None = None,
        on_progress: Callable[[Manifest], None] | None = None,
    ) -> Manifest:
        """The final manifest. Outlasts an outage of the store; raises TimeoutError."""
        ledger = self._ledger(id)
        started_at = report_at = time.monotonic()
        while True:
            now = time.monotonic()
            with suppress(StoreUnavailable):
                if manifest := final_manifest(self.store, id):
                    return manifest
                if now >= report_at:
                    report_at = now + _PROGRESS_SECONDS
                    if on_progress:
                        on_progress(self._progress(ledger))
                    else:
                        ledger.job.read_state(self.store)  # raises if it has been deleted
            if timeout is not None and now - started_at >= timeout:
                raise TimeoutError(f"The job {id!r} has not ended after {timeout:g} seconds.")
            time.sleep(min(max((now - started_at) / 100, 0.1), _PROGRESS_SECONDS))

    def results(self, id: str, *, partial: bool = False) -> Iterator[Record]:
        """Results and failures together, in input order. `partial`: those there are so far."""
        if self._ended(id, or_else_raise=not partial):
            files = (self._parsed(id, name) for name in (OUTPUT, ERRORS))
            return heapq.merge(*files, key=lambda record: record["line"])
        return (orjson.loads(record.text) for record in self._so_far(id)[1])

    def open(
        self, id: str, name: Literal["output.jsonl", "errors.jsonl"], start: int = 0
    ) -> BinaryIO:
        """Stream one of a finished job's files, from byte `start`."""
        if name not in (OUTPUT, ERRORS):
            raise UsageError(f"A job's files are {OUTPUT} and {ERRORS}.")
        self._ended(id, or_else_raise=True)
        return open_result(self.store, id, name, start)

    def download(
        self, id: str, folder: str | os.PathLike[str], *, partial: bool = False
    ) -> Manifest:
        """Write output.jsonl, errors.jsonl and manifest.json into `folder`."""
        manifest = self._ended(id, or_else_raise=not partial)
        if manifest is None:
            with suppress(MissingPiece):  # it ended meanwhile
                so_far, records = self._so_far(id)
                return download_partial(records, so_far, Path(folder))
            return self.download(id, folder)
        download_final(self.store, manifest, Path(folder))
        return manifest

    def cancel(self, id: str) -> Manifest:
        """Keep what is finished and run no more. Harmless if the job has ended."""

        def change(state: JobState) -> None:
            if state.ending is None and state.cancelled_at is None:
                state.cancelled_at = time.time()

        ledger = self._ledger(id)
        ledger.job.update_state(self.store, change)
        return self._end_if_over(ledger) or self.status(id)

    def retry(self, id: str) -> str:
        """Make a new job that keeps the results and runs the retryable failures again."""
        self._ended(id, or_else_raise=True)
        old = catalog.load(self.store, id)
        return self._launch(stage_retry(self.store, old, self._prepare(None), RETRYABLE))

    def delete(self, id: str) -> None:
        """Remove a job with its input and results. If it is running, workers drop it."""
        catalog.delete(self.store, catalog.load(self.store, id))

    def workers(self) -> list[presence.WorkerInfo]:
        return presence.living(self.store)

    def rejections(self) -> Iterator[rejections.Rejection]:
        """The inbox messages that were set aside, newest first."""
        return rejections.recent(self.store)

    def check(self) -> None:
        """Raise unless Redis answers and the store is fit for use."""
        if self.queues:
            self.queues.check()
        if not self._is_store_checked:
            check_store(self.store)
            self._is_store_checked = True

    def _prepare(self, job_id: str | None) -> str:
        job_id = f"batch_{new_token()}" if job_id is None else check_name(job_id, "job id")
        self.check()
        return job_id

    def _launch(self, staged: Job) -> str:
        job = catalog.commit(self.store, staged)
        if not job.shards:
            self._end_if_over(Ledger(self.store, job))
        elif self.queues and job.token == staged.token:
            try:
                self.queues.wake(job.options.queue, len(job.shards))
            except QueueUnavailable as error:
                logs.warning("not_queued", f"{error} The next tick will queue the job.", job=job.id)
        return job.id

    def _end_if_over(self, ledger: Ledger) -> Manifest | None:
        return assemble(self.store, ledger.survey(), self.settings.lease_seconds)

    def _ledger(self, job_id: str) -> Ledger:
        return Ledger(self.store, catalog.load(self.store, job_id))

    def _progress(self, ledger: Ledger) -> Manifest:
        return current_manifest(ledger.survey(), ledger.job.read_state(self.store))

    def _ended(self, job_id: str, *, or_else_raise: bool) -> Manifest | None:
        manifest = final_manifest(self.store, job_id)
        if manifest is None and or_else_raise:
            catalog.load(self.store, job_id)
            raise JobUnfinished(
                f"The job {job_id!r} has not ended: wait for it, cancel it, or fetch its partial "
                "results (--partial)."
            )
        return manifest

    def _so_far(self, job_id: str) -> tuple[Manifest, Iterator[Recorded]]:
        ledger = self._ledger(job_id)
        survey, state = ledger.survey(), ledger.job.read_state(self.store)
        ending = state.ending
        pieces = (ending.unfinished, ending.unrun) if ending else (survey.checkpoints(), {})
        return current_manifest(survey, state), ordered_records(self.store, ledger.job, *pieces)

    def _parsed(self, job_id: str, name: str) -> Iterator[Record]:
        with open_result(self.store, job_id, name) as stream:
            yield from map(orjson.loads, stream)
