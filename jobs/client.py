"""The Python client, which the CLI, the inbox, schedules and the HTTP server also use."""

import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NoReturn, Self, cast

from batchmill.jobs import errors, logs
from batchmill.jobs.broker import dead_letters
from batchmill.jobs.machine import machine_options
from batchmill.jobs.options import JobOptions, is_name
from batchmill.jobs.records import RETRYABLE, Record, parse_record
from batchmill.jobs.results import downloads, ending, salvage, waiting
from batchmill.jobs.results.listing import list_jobs
from batchmill.jobs.services import Services
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog, heartbeat, result_files, transitions
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, job_key
from batchmill.jobs.state.manifest import Manifest, final_manifest
from batchmill.jobs.state.progress import ProgressReader
from batchmill.jobs.state.shard_files import MissingObject
from batchmill.jobs.store import Store

if TYPE_CHECKING:
    import pyarrow as pa

    from batchmill.jobs.local.background import LocalWorker
    from batchmill.jobs.submit.sources import Input


class Client(Services):
    """Submits jobs and reads their results. Safe to share between threads.

    `store` and `redis` default to BATCHMILL_STORE and BATCHMILL_REDIS. Failures are raised as
    subclasses of BatchmillError.
    """

    _worker: "LocalWorker | None" = None

    def __init__(self, store: str | os.PathLike[str] | None = None, redis: str | None = None):
        super().__init__(Settings.load(store=store and os.fspath(store), redis=redis))

    @classmethod
    def local(cls, **options: Any) -> Self:
        """A client that runs its jobs on this machine, and keeps the model loaded between them.

        It takes the machine options of `batchmill run`. Its jobs last until it is closed.
        """
        from batchmill.jobs.local.background import LocalWorker

        worker = LocalWorker(machine_options(**options))
        client = cls.__new__(cls)
        Services.__init__(client, worker.settings)
        client._worker, client._has_fleet = worker, False
        weakref.finalize(client.store, worker.close)  # `results` reads on without the client
        return client

    def close(self) -> None:
        """End a local client's processes, and delete its jobs. Other clients hold nothing."""
        if self._worker:
            self.store = cast(Store, _ClosedStore())
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        input: "Input",
        *,
        id: str | None = None,
        options: JobOptions | None = None,
        on_progress: Callable[[Manifest], None] | None = None,
    ) -> list[Record]:
        """Submit a job, wait for it, and return a record for each line. Ctrl-C cancels the job."""
        job_id = self.submit(input, id=id, options=options)
        try:
            manifest = self.wait(job_id, on_progress=on_progress)
        except KeyboardInterrupt:
            self.cancel(job_id)
            message = f"The job is cancelled. `retry({job_id!r})` runs the lines that are left."
            logs.warning("interrupted", message, job=job_id)
            raise
        for warning in (*manifest.warnings, *(model.message for model in manifest.halted_models)):
            logs.warning("job_warning", warning, job=job_id)
        return list(self.results(job_id))

    def submit(
        self,
        input: "Input",
        *,
        id: str | None = None,
        options: JobOptions | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> str:
        """Store and queue a job, and return its id. To repeat the call with an `id` is safe.

        `input` is a path, "-" or s3://…; an open file; a table; or prompts, requests or rows.
        """
        from batchmill.jobs.submit import sources, submission  # the readers are slow to import

        files, options = sources.files_of(input, options or JobOptions())
        try:
            return submission.submit(self, files, id, options, origin or {}).id
        finally:
            self._wake_worker()

    def status(self, id: str) -> Manifest:
        """The manifest as it stands."""
        return waiting.read_status(self, id, self.living_workers())

    def jobs(
        self,
        after: str | None = None,
        *,
        status: str | Collection[str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Iterator[Manifest]:
        """Jobs, newest first, starting beyond the one called `after`. Lazy.

        A job must have one of the statuses given (or be "unfinished"), and all of the labels.
        """
        found = list_jobs(self, after, status, metadata)
        return (job for job in found if isinstance(job, Manifest))

    def listing(self, after: str | None = None) -> Iterator[Manifest | errors.Unreadable]:
        """As `jobs`, with those that cannot be read in their places."""
        return list_jobs(self, after)

    def wait(
        self,
        id: str,
        *,
        timeout: float | None = None,
        on_progress: Callable[[Manifest], None] | None = None,
    ) -> Manifest:
        """The final manifest. Outlasts an outage of the store; raises TimeoutError.

        If no worker serves the job's queue, it logs a warning, once.
        """
        return waiting.wait_for_end(self, id, timeout, on_progress, warns=self._has_fleet)

    def results(self, id: str, *, partial: bool = False) -> Iterator[Record]:
        """Results and failures together, in input order. `partial`: those there are so far."""
        if not partial:
            return (record for record, _ in downloads.final_records(self.store, self._final(id)))
        if is_name(id) and self.store.get(job_key(id, MANIFEST)):
            records = downloads.remaining_records(self.store, id)
        else:
            records = iter(downloads.results_so_far(self.store, id)[1])
        return (parse_record(record.text) for record in records)

    def table(self, id: str, *, partial: bool = False, row_per_choice: bool = False) -> "pa.Table":
        """The input's columns with the answers beside them, as in results.parquet."""
        from batchmill.jobs.tables.writing import read_table  # pyarrow is slow to import

        with TemporaryDirectory(prefix="batchmill-") as folder:
            self.download(id, folder, partial=partial)
            return read_table(self.store, id, Path(folder), partial, row_per_choice)

    def open(
        self, id: str, name: Literal["output.jsonl", "errors.jsonl"], start: int = 0
    ) -> BinaryIO:
        """Stream one of a finished job's files, from byte `start`."""
        if name not in (OUTPUT, ERRORS):
            raise errors.UsageError(f"A job's files are {OUTPUT} and {ERRORS}.")
        self._final(id)
        return result_files.open_result(self.store, id, name, start)

    def download(
        self, id: str, folder: str | os.PathLike[str], *, partial: bool = False
    ) -> Manifest:
        """Write output.jsonl, errors.jsonl and manifest.json into `folder`."""
        try:
            manifest = final_manifest(self.store, id) if partial else self._final(id)
            if manifest:
                downloads.download_final(self.store, manifest, Path(folder))
                return manifest
        except errors.Damaged as damage:
            if not partial:
                raise
            return downloads.download_remains(self.store, id, damage, Path(folder))
        with suppress(MissingObject):  # it ended meanwhile
            so_far, records = downloads.results_so_far(self.store, id)
            return downloads.download_partial(records, so_far, Path(folder))
        return self.download(id, folder, partial=True)

    def cancel(self, id: str) -> Manifest:
        """Keep what is finished and run no more. Harmless if the job has ended."""
        job = salvage.load_or_salvage(self.store, id)
        state = transitions.cancel(self.store, job)
        try:
            if state.ending and (manifest := final_manifest(self.store, id)):
                return manifest
        except errors.Damaged:  # it has ended, which is all that the caller wants
            return downloads.describe_remains(self.store, id)
        if job.is_stand_in:
            salvage.replace_damaged(self.store, job)
        return ending.end_job(self, ProgressReader(self.store, job).snapshot()) or self.status(id)

    def retry(self, id: str) -> str:
        """Make a new job that keeps the results and runs the retryable failures again."""
        from batchmill.jobs.submit.retry import stage_retry
        from batchmill.jobs.submit.submission import new_job_id, start

        self._final(id)
        old = catalog.load(self.store, id)
        self.check()
        try:
            return start(self, stage_retry(self.store, old, new_job_id(), RETRYABLE)).id
        finally:
            self._wake_worker()

    def delete(self, id: str) -> None:
        """Remove a job with its input and results. If it is running, workers drop it."""
        try:
            catalog.delete(self.store, catalog.load(self.store, id))
        except errors.UnknownFormat:
            catalog.delete_unreadable(self.store, id)

    def workers(self) -> list[heartbeat.WorkerInfo]:
        return heartbeat.living(self.store)

    def rejections(self) -> Iterator[dead_letters.Rejection]:
        """The inbox messages that were set aside, newest first."""
        return dead_letters.recent(self.store)

    def _wake_worker(self) -> None:
        if self._worker:
            self._worker.wake()

    def _final(self, job_id: str) -> Manifest:
        manifest = self.status(job_id)
        if not manifest.is_finished:
            cancel = " cancel it," if manifest.status == "in_progress" else ""
            raise errors.JobUnfinished(
                f"The job {job_id!r} has not ended: wait for it,{cancel} or fetch its partial "
                "results (--partial)."
            )
        return manifest


class _ClosedStore:
    def __getattr__(self, name: str) -> NoReturn:
        raise errors.UsageError("This local client is closed, and its jobs are gone with it.")
