"""A shard in this worker's hands. A thread of its own keeps the lease and writes checkpoints,
so that a slow store never holds up the engine."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from batchmill.jobs import logs, records
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.errors import StoreError
from batchmill.jobs.records import Line, Problem, Recorded
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.lease import Lease, LeaseLost
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.job_handle import JobHandle

LONGEST_PAUSE_LEASES = 4


class LeasedShard:
    def __init__(self, context: WorkerContext, handle: JobHandle, lease: Lease) -> None:
        self.handle = handle
        self.job = lease.job
        self.shard = lease.shard
        self.model_index = self.job.shards[self.shard].model
        self.model = self.job.models[self.model_index]
        self.health = handle.health[self.model_index]
        self.history = lease.state.model_copy(deep=True)  # as claimed
        self.unfed: deque[Line] = deque()
        self.unanswered = self.job.shards[self.shard].lines - lease.state.tally.lines
        self.unstored_bytes = 0  # of the records that await a checkpoint
        self.is_open = True  # whether it still takes answers
        self.is_settled = False  # whether the store has heard the last of it
        self._context = context
        self._lease = lease
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._records: list[Recorded] = []
        self._tally = Counts()
        self._changes: list[tuple[dict[str, Any], threading.Event]] = []
        self._release: tuple[str | None, float] | None = None

    def start(self, lines: list[Line], then: Callable[["LeasedShard"], None]) -> None:
        """`then` runs in the holding's thread, once it is settled."""
        self.unfed.extend(lines)
        threading.Thread(target=self._keep, args=(then,), daemon=True).start()

    def succeed(
        self, line: Line, body: dict[str, Any], origin: Provenance, wants_json: bool
    ) -> None:
        record = records.result(self.job.token, line, body)
        with self._lock:
            if self.is_open:
                self._tally.count_result(ENDPOINTS[line.url].count(body), origin, wants_json)
                self._add(record)

    def fail(self, line: Line, problem: Problem) -> None:
        record = records.failure(self.job.token, line, problem, ran=True)
        with self._lock:
            if self.is_open:
                self._tally.count_failure(problem.code)
                self._add(record)
        request = records.request_id(self.job.token, line)
        facts = {"request": request, "line": line.number, "code": problem.code}
        logs.info("request_failed", "A request failed.", **self.ids, **facts)

    def charge_loading(self, seconds: float) -> None:
        with self._lock:
            self._tally.load_seconds += seconds

    def save(self, **changes: Any) -> threading.Event:
        """Checkpoint now, with these changes to the lease. The event says when it is stored."""
        saved = threading.Event()
        with self._lock:
            self._changes.append((changes, saved))
        self._wake.set()
        return saved

    def hand_back(self, reason: str | None = None) -> None:
        """Checkpoint and give the shard up. With a `reason`, nobody tries it for a while."""
        pause = 0.0
        if reason:
            lease_seconds = self._context.settings.lease_seconds
            pause = lease_seconds * min(
                2 ** min(self._lease.state.hand_backs, 10) / 4, LONGEST_PAUSE_LEASES
            )
        with self._lock:
            if self.is_open:
                self.is_open = False
                self._release = (reason, pause * random.uniform(1, 1.25))
        self._wake.set()

    @property
    def ids(self) -> dict[str, Any]:
        return {"job": self.job.id, "shard": self.shard}

    def _add(self, record: Recorded) -> None:
        self._records.append(record)
        self.unstored_bytes += len(record.text)
        self.unanswered -= 1
        if not self.unanswered:
            self.is_open = False
            self._wake.set()

    def _keep(self, then: Callable[["LeasedShard"], None]) -> None:
        try:
            self._write_until_settled()
        except LeaseLost:
            self.handle.survived.add(self.shard)
            self._context.count("lease_lost")
            logs.warning("lease_lost", "A shard is no longer this worker's.", **self.ids)
        finally:
            self.is_open, self.is_settled = False, True
            then(self)

    def _write_until_settled(self) -> None:
        settings, state = self._context.settings, self._lease.state
        # Early enough that the write has landed when the checkpoint period ends.
        period = min(settings.checkpoint_seconds * 0.75, settings.lease_seconds / 3)
        pause, complained = period, False
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            started_at = time.monotonic()
            try:
                self._write(is_overdue=complained)
            except StoreError as error:
                self._context.count("store_error")
                if not complained:
                    logs.warning("checkpoint_delayed", f"{error} Trying again.", **self.ids)
                pause, complained = min(period, 0.5), True
                continue
            if state.holder is None:
                break
            pause, complained = max(period - (time.monotonic() - started_at), period / 4), False
        if state.done:
            self.handle.progress_reader.note_done(self.shard, state)
            self._context.count("shard_done")
            logs.info("shard_done", "A shard is done.", **self.ids, lines=state.tally.lines)
        else:
            self._context.count("shard_handed_back")
            logs.info("shard_handed_back", state.waiting_reason or "A shard is free.", **self.ids)

    def _write(self, is_overdue: bool) -> None:
        lease = self._lease
        with self._lock:
            fresh, self._records = self._records, []
            tally = self._tally
            if fresh:
                self._tally = Counts()
            changes, release = list(self._changes), self._release
        is_due = time.monotonic() - lease.written_at > self._context.settings.lease_seconds / 4
        if not (fresh or changes or release or is_due or is_overdue):
            return
        if fresh:
            try:
                lease.stage(fresh, tally)
            except StoreError:
                with self._lock:
                    self._records[:0] = fresh
                    self._tally.add(tally)
                lease.write()  # a full store may still take this, and then the shard stays ours
                raise
            with self._lock:
                self.unstored_bytes -= sum(len(record.text) for record in fresh)
            fresh.clear()
            self._context.count("checkpoint", tally)
        for values, _ in changes:
            for name, value in values.items():
                setattr(lease.state, name, value)
        if release:
            lease.release(*release)
        lease.write()
        with self._lock:
            del self._changes[: len(changes)]
        for _, saved in changes:
            saved.set()
