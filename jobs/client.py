"""The Python client. The CLI, the inbox and the HTTP API all go through it."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from batchmill.jobs.broker import dead_letters
from batchmill.jobs.errors import (
    Damaged,
    JobNotFound,
    JobUnfinished,
    UnknownFormat,
    Unreadable,
    UsageError,
)
from batchmill.jobs.options import JobOptions, is_name
from batchmill.jobs.records import RETRYABLE, Record, parse_record
from batchmill.jobs.results import lifecycle, salvage
from batchmill.jobs.results.downloads import (
    describe_remains,
    download_final,
    download_partial,
    download_remains,
    final_records,
    open_result,
    remaining_records,
    results_so_far,
)
from batchmill.jobs.results.waiting import wait_for_end
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog, heartbeat
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, JobState, job_key
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.state.shard_files import MissingPiece
from batchmill.jobs.store import open_store
from batchmill.jobs.store.versioned import check_store
from batchmill.jobs.submit.retry import stage_retry

if TYPE_CHECKING:
    from batchmill.jobs.broker.queues import Queues
    from batchmill.jobs.inputs import InputFile

Input = str | os.PathLike[str] | BinaryIO | Iterable[Mapping[str, Any] | str]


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
        from batchmill.jobs.broker.queues import Queues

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
        from batchmill.jobs.submit.sources import files_of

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
        from batchmill.jobs.submit.intake import stage

        job_id = lifecycle.choose_id(id)
        self.check()
        job = stage(self.store, job_id, files, options or JobOptions(), dict(origin or {}))
        return lifecycle.start(self, job).id

    def status(self, id: str) -> Manifest:
        """The manifest as it stands."""
        return final_manifest(self.store, id) or lifecycle.progress(self, self._progress_reader(id))

    def jobs(self, after: str | None = None) -> Iterator[Manifest]:
        """Every job, newest first, starting beyond the one called `after`. Lazy."""
        return (job for job in self.listing(after) if isinstance(job, Manifest))

    def listing(self, after: str | None = None) -> Iterator[Manifest | Unreadable]:
        """As `jobs`, with those that cannot be read in their places."""

        def describe(entry: tuple[str, str]) -> Manifest | Unreadable | None:
            job_id, token = entry
            try:
                with suppress(UnknownFormat):  # a job that has ended can do without its job.json
                    if catalog.load(self.store, job_id).token != token:
                        return None
                return self.status(job_id)
            except JobNotFound:
                return None
            except UnknownFormat as error:
                return Unreadable.of("job", job_id, error)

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
        return wait_for_end(self, id, timeout, on_progress)

    def results(self, id: str, *, partial: bool = False) -> Iterator[Record]:
        """Results and failures together, in input order. `partial`: those there are so far."""
        if not partial:
            return (record for record, _ in final_records(self.store, self._final(id)))
        if self.store.get(job_key(id, MANIFEST)) if is_name(id) else None:
            records = remaining_records(self.store, id)
        else:
            records = results_so_far(self.store, id)[1]
        return (parse_record(record.text) for record in records)

    def open(
        self, id: str, name: Literal["output.jsonl", "errors.jsonl"], start: int = 0
    ) -> BinaryIO:
        """Stream one of a finished job's files, from byte `start`."""
        if name not in (OUTPUT, ERRORS):
            raise UsageError(f"A job's files are {OUTPUT} and {ERRORS}.")
        self._final(id)
        return open_result(self.store, id, name, start)

    def download(
        self, id: str, folder: str | os.PathLike[str], *, partial: bool = False
    ) -> Manifest:
        """Write output.jsonl, errors.jsonl and manifest.json into `folder`."""
        try:
            manifest = final_manifest(self.store, id) if partial else self._final(id)
            if manifest:
                download_final(self.store, manifest, Path(folder))
                return manifest
        except Damaged as damage:
            if not partial:
                raise
            return download_remains(self.store, id, damage, Path(folder))
        with suppress(MissingPiece):  # it ended meanwhile
            so_far, records = results_so_far(self.store, id)
            return download_partial(records, so_far, Path(folder))
        return self.download(id, folder, partial=True)

    def cancel(self, id: str) -> Manifest:
        """Keep what is finished and run no more. Harmless if the job has ended."""

        def change(state: JobState) -> None:
            if state.ending is None and state.cancelled_at is None:
                state.cancelled_at = time.time()

        job = salvage.load_or_stand_in(self.store, id)
        state = job.update_state(self.store, change)
        try:
            if state.ending and (manifest := final_manifest(self.store, id)):
                return manifest
        except Damaged:  # it has ended, which is all that the caller wants
            return describe_remains(self.store, id)
        if job.is_stand_in:
            salvage.adopt(self.store, job)
        return lifecycle.end_if_over(
            self, ProgressReader(self.store, job).snapshot()
        ) or self.status(id)

    def retry(self, id: str) -> str:
        """Make a new job that keeps the results and runs the retryable failures again."""
        self._final(id)
        old = catalog.load(self.store, id)
        self.check()
        staged = stage_retry(self.store, old, lifecycle.choose_id(None), RETRYABLE)
        return lifecycle.start(self, staged).id

    def delete(self, id: str) -> None:
        """Remove a job with its input and results. If it is running, workers drop it."""
        try:
            catalog.delete(self.store, catalog.load(self.store, id))
        except UnknownFormat:
            catalog.delete_unreadable(self.store, id)

    def workers(self) -> list[heartbeat.WorkerInfo]:
        return heartbeat.living(self.store)

    def rejections(self) -> Iterator[dead_letters.Rejection]:
        """The inbox messages that were set aside, newest first."""
        return dead_letters.recent(self.store)

    def check(self) -> None:
        """Raise unless Redis answers and the store is fit for use."""
        self.store.both(self._check_redis, self._check_store)

    def _check_redis(self) -> None:
        if self.queues:
            self.queues.check()

    def _check_store(self) -> None:
        if not self._is_store_checked:
            check_store(self.store)
            self._is_store_checked = True

    def _progress_reader(self, job_id: str) -> ProgressReader:
        return ProgressReader(self.store, catalog.load(self.store, job_id))

    def _final(self, job_id: str) -> Manifest:
        manifest = self.status(job_id)
        if not manifest.is_finished:
            raise JobUnfinished(
                f"The job {job_id!r} has not ended: wait for it, cancel it, or fetch its partial "
                "results (--partial)."
            )
        return manifest
