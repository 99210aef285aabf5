"""What `Client.local` has for a worker: a runner that outlives its jobs, and its model with it."""

import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchmill.jobs import logs
from batchmill.jobs.errors import JobNotFound
from batchmill.jobs.launch import MAX_FRUITLESS_RESTARTS, LocalRunner
from batchmill.jobs.records import Problem
from batchmill.jobs.results.ending import end_job
from batchmill.jobs.services import Services
from batchmill.jobs.settings import Settings
from batchmill.jobs.state import catalog, transitions
from batchmill.jobs.state.progress import ProgressReader

_POLL_SECONDS = 0.25


class LocalWorker:
    """A temporary store, a runner's process on it, and a thread that sees its jobs to their end."""

    def __init__(self, machine: Mapping[str, Any]) -> None:
        settings = Settings.load()
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="batchmill-"))
        try:
            self._runner = LocalRunner(self._folder, machine, is_temporary=True)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        own = {"store": str(self._runner.store), "redis": None}
        self.settings = settings.model_copy(update=own)
        self._services = Services(self.settings)
        self._woken = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="batchmill", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Say that the store has a new job."""
        self._woken.set()

    def close(self) -> None:
        """End the processes and delete the store. A forked child leaves them to its parent."""
        if os.getpid() == self._owner:
            self._is_closed = True
            self._woken.set()
            if threading.current_thread() is not self._thread:  # a finalizer may run anywhere
                self._thread.join()

    def _serve(self) -> None:
        try:
            with self._runner:
                while not self._is_closed:
                    self._woken.wait(self.settings.lease_seconds / 4)
                    self._woken.clear()
                    self._run_all()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _run_all(self) -> None:
        while not self._is_closed:
            try:
                if not (jobs := self._unfinished()):
                    return
                self._run_queue(jobs[0].job.options.queue)
            except JobNotFound:  # it was deleted meanwhile
                continue
            except Exception as error:  # such as a full disk: `wait` must not be left alone
                logs.warning("local_fault", f"The local worker will try again: {error}")
                return

    def _run_queue(self, queue: str) -> None:
        """Run the jobs that a queue has now, restarting a dead runner while that makes progress."""
        jobs = self._unfinished(queue)
        reason, recorded, fruitless = "The runner could not finish this job.", -1, 0
        while True:
            if not self._runner.is_alive:
                self._runner.restart()
            self._runner.begin(queue)
            while (status := self._runner.wait(_POLL_SECONDS)) is None:
                if self._is_closed:
                    return
                with suppress(Exception):  # the runner's reply must be read; `_run_all` reports it
                    self._unfinished(queue)
            if self._runner.is_alive:
                break
            before, recorded = recorded, sum(reader.snapshot().counts.lines for reader in jobs)
            fruitless = 0 if recorded > before else fruitless + 1
            if fruitless > MAX_FRUITLESS_RESTARTS:
                reason = f"The runner keeps stopping (exit status {status})."
                break
        tried = {reader.job.token for reader in jobs}
        for reader in self._unfinished(queue):
            if reader.job.token in tried:
                self._abort(reader, reason)

    def _unfinished(self, queue: str | None = None) -> list[ProgressReader]:
        """The jobs that have work left. Those that are over are ended on the way."""
        store, readers = self._services.store, []
        for listing, _ in catalog.active(store, queue):
            with suppress(JobNotFound):
                if job := catalog.resolve(store, listing):
                    reader = ProgressReader(store, job)
                    if end_job(self._services, reader.snapshot()):
                        catalog.retire(store, job)
                    elif not transitions.read_state(store, job).ending:
                        readers.append(reader)
        return readers

    def _abort(self, reader: ProgressReader, reason: str) -> None:
        """No other worker will come, so the lines that are left fail. `retry` runs them."""
        store, job, progress = self._services.store, reader.job, reader.snapshot()
        problem = Problem("batch_aborted", progress.hand_back_reason() or reason)
        for model in {job.shards[shard].model for shard in progress.unfinished}:
            transitions.halt_model(store, job, model, problem)
        end_job(self._services, reader.snapshot(), force=True)
