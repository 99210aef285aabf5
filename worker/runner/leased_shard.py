"""A shard that this worker has leased.

A thread of its own renews the lease and writes the checkpoints, so that a slow store never holds
up the engine. Other threads only queue records and changes for it, under a lock.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from batchmill.jobs import logs, records
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.errors import StoreError
from batchmill.jobs.records import AnswerUsage, Line, Problem, Recorded, encodable
from batchmill.jobs.reuse.candidates import Candidates
from batchmill.jobs.state import model_identity
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.lease import Awaited, Lease, LeaseLost, Report
from batchmill.worker.runner import policy
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.job_handle import JobHandle

_Change = Callable[[Lease], None]
_DUPLICATES_PER_LINE = 32  # they need no engine, but their memory must stay bounded


class Copy(NamedTuple):
    """A line that is to get another record's answer."""

    line: Line
    read: Callable[[], bytes | None]  # that record, unless a disk has failed
    provenance: Provenance
    wants_json: bool
    is_reused: bool  # from an earlier job


class LeasedShard:
    def __init__(
        self,
        context: WorkerContext,
        handle: JobHandle,
        lease: Lease,
        lines: list[Line],
        candidates: Candidates | None = None,
    ) -> None:
        self.handle = handle
        self.job = lease.job
        self.shard = lease.shard
        self.ids: dict[str, Any] = {"job": self.job.id, "shard": self.shard}  # for logs
        self.model_index = self.job.shards[self.shard].model
        self.model = self.job.models[self.model_index]
        self.model_label = model_identity.label(self.job.models, self.model_index)
        self.breaker = handle.breakers[self.model_index]
        self.claimed = lease.state
        self.claimed_at = time.monotonic()
        # The lines that are not yet in the engine. This queue is the main thread's to change.
        self.pending = deque(policy.suspects_first(self.claimed, lines))
        self.candidates = candidates  # until its model is loaded
        self.copies: deque[Copy] = deque()  # the main thread's too
        self.duplicates = 0  # the lines that wait for an identical request's answer
        self.unanswered = len(lines)
        self.unstored_bytes = 0  # of the records that await a checkpoint
        self.awaited: Awaited | None = "load"  # None once its model is loaded
        self.is_open = True  # whether it still takes answers
        self.has_ended = False  # whether its last write is done, or its lease is lost
        self._context = context
        self._lease = lease
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._records: list[Recorded] = []
        self._counts = Counts()
        self._changes: list[_Change] = []
        self._waiters: list[threading.Event] = []
        self._on_stored: Callable[[], None] = lambda: None
        self._hand_backs = self.claimed.hand_backs
        self._reported = Report()

    def start(self, on_stored: Callable[[], None], on_end: Callable[["LeasedShard"], None]) -> None:
        """Start the shard's thread. It calls `on_stored` after each checkpoint that was asked for,
        and `on_end` as its last act."""
        self._on_stored = on_stored
        threading.Thread(target=self._run, args=(on_end,), daemon=True).start()

    @property
    def load(self) -> float:
        """The unanswered lines, as far as they will keep the engine busy."""
        return self.unanswered - self.duplicates * (1 - 1 / _DUPLICATES_PER_LINE)

    def model_has_results(self) -> bool:
        return self.handle.has_results(self.model_index)

    def succeed(
        self,
        line: Line,
        body: dict[str, Any],
        usage: AnswerUsage,
        provenance: Provenance,
        wants_json: bool,
    ) -> bytes:
        """Returns the record's text."""
        record = records.result(self.job.token, line, body)
        with self._lock:
            if self.is_open:
                self._counts.count_result(usage, provenance, wants_json)
                self._add(record)
        return record.text

    def record_copy(self, copy: Copy, original: bytes) -> None:
        endpoint = ENDPOINTS[copy.line.url]
        record = records.copied(self.job.token, copy.line, endpoint.id_prefix, original)
        usage = endpoint.count(endpoint.outline(original))
        self.handle.meter.note_copy()
        with self._lock:
            if self.is_open:
                self._counts.count_result(usage, copy.provenance, copy.wants_json)
                self._counts.count_copy(usage, copy.is_reused)
                self._add(record)

    def fail(self, line: Line, problem: Problem) -> None:
        record = records.failure(self.job.token, line, problem, ran=True)
        with self._lock:
            if self.is_open:
                self._counts.count_failure(problem.code)
                self._add(record)
        request = records.request_id(self.job.token, line)
        facts = {"request": request, "line": line.number, "code": problem.code}
        logs.info("request_failed", "A request failed.", **self.ids, **facts)

    def mark_ready(self) -> None:
        """A wait is reported with the lease's next renewal, but its end is reported at once."""
        self.awaited = None
        if self._reported.awaited:
            self._wake.set()

    def add_load_time(self, seconds: float) -> None:
        with self._lock:
            self._counts.load_seconds += seconds

    def checkpoint(self, change: _Change | None = None) -> threading.Event:
        """Checkpoint now, and apply `change` to the lease. The event is set once it is stored."""
        stored = threading.Event()
        with self._lock:
            if change and self.is_open:
                self._changes.append(change)
            self._waiters.append(stored)
        self._wake.set()
        return stored

    def is_checkpointing(self) -> bool:
        return bool(self._waiters)

    def hand_back(self, reason: str | None = None) -> None:
        """Checkpoint and release the lease. With a `reason`, no worker claims it for a while."""
        pause = policy.hand_back_pause(self._hand_backs, self._context.settings.lease_seconds)
        pause *= random.uniform(1, 1.25) if reason else 0
        with self._lock:
            if self.is_open:
                self.is_open = False
                self._changes.append(lambda lease: lease.release(reason, pause))
        self._wake.set()

    def back_off(self, reason: str) -> None:
        """Hand the shard back, and leave its model's other shards alone too."""
        reason = encodable(reason)
        self.handle.back_off(self.model_index, reason)
        self.hand_back(reason)

    def halt_model(self, problem: Problem) -> None:
        """Fail all the model's remaining lines, on every worker."""
        self.handle.halt(self.model_index, problem._replace(message=encodable(problem.message)))
        self.hand_back()
        facts = {"model": self.model_label, "code": problem.code}
        logs.info("model_halted", "A model will run no more lines.", **self.ids, **facts)

    def _add(self, record: Recorded) -> None:
        self._records.append(record)
        self.unstored_bytes += len(record.text)
        self.unanswered -= 1
        if not self.unanswered:
            self.is_open = False
            self._wake.set()

    def _run(self, on_end: Callable[["LeasedShard"], None]) -> None:
        try:
            self._write_while_held()
        except LeaseLost:
            self.handle.note_lease_lost(self.shard)
            self._context.count("lease_lost")
            logs.warning("lease_lost", "A shard is no longer this worker's.", **self.ids)
        finally:
            self.is_open, self.has_ended = False, True
            on_end(self)

    def _write_while_held(self) -> None:
        settings, state = self._context.settings, self.claimed
        # Each write starts early enough to have landed when the checkpoint period ends.
        period = min(settings.checkpoint_seconds * 0.75, settings.lease_seconds / 3)
        pause, is_retry = period, False
        while state.holder is not None:
            self._wake.wait(pause)
            self._wake.clear()
            started_at = time.monotonic()
            try:
                self._write(is_retry)
            except StoreError as error:
                self._context.count("store_error")
                if not is_retry:
                    logs.warning("checkpoint_delayed", f"{error} Trying again.", **self.ids)
                pause, is_retry = min(period, 0.5), True
            else:
                state = self._lease.state
                pause, is_retry = max(period - (time.monotonic() - started_at), period / 4), False
        if state.done:
            self.handle.progress_reader.note_done(self.shard, state)
            self._context.count("shard_done")
            logs.info("shard_done", "A shard is done.", **self.ids, lines=state.tally.lines)
        else:
            self._context.count("shard_handed_back")
            logs.info("shard_handed_back", state.waiting_reason or "A shard is free.", **self.ids)

    def _write(self, is_retry: bool) -> None:
        lease = self._lease
        with self._lock:  # all at once, so that a release follows every record that came before it
            fresh, counts = self._records, self._counts
            self._records, self._counts = [], Counts() if fresh else counts
            changes, waiters = list(self._changes), list(self._waiters)
        is_due = time.monotonic() - lease.written_at > self._context.settings.lease_seconds / 4
        to_compute = max(self.unanswered - self.duplicates - len(self.copies), 0)
        report = Report(awaited=self.awaited, pace=self.handle.meter.pace(self.shard, to_compute))
        if not (fresh or changes or waiters or is_due or is_retry or report != self._reported):
            return
        if fresh:
            self._store_records(fresh, counts)
        for change in changes:
            change(lease)
        with self._lock:
            del self._changes[: len(changes)]
        lease.report(report)
        self._reported = report
        if report.awaited and not self.awaited:  # `mark_ready` came meanwhile
            self._wake.set()
        lease.write()
        with self._lock:
            del self._waiters[: len(waiters)]
        for stored in waiters:
            stored.set()
        if waiters:
            self._on_stored()

    def _store_records(self, fresh: list[Recorded], counts: Counts) -> None:
        try:
            self._lease.add_records(fresh, counts)
        except StoreError:
            with self._lock:
                self._records[:0] = fresh
                self._counts.add(counts)
            self._lease.write()  # a full store may still take this, and then the shard stays ours
            raise
        with self._lock:
            self.unstored_bytes -= sum(len(record.text) for record in fresh)
        fresh.clear()  # their memory is free before the lease's write, which may be slow
        self._hand_backs = 0
        self._context.count("checkpoint", counts)
