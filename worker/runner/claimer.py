"""Decides which shard to take next, in a thread of its own, before the engine runs dry.

Jobs take turns, so a small one is not stuck behind a huge one. A worker takes no more than its
share of a job, so the job spreads. And it keeps to its model unless another has nobody at all.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchmill.jobs import logs
from batchmill.jobs.errors import (
    BatchmillError,
    Damaged,
    JobNotFound,
    NewerFormat,
    StoreError,
    StoreUnavailable,
)
from batchmill.jobs.state import catalog, heartbeat
from batchmill.jobs.state.lease import Lease, LeaseLost
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.job_handle import JobHandle, crowding
from batchmill.worker.runner.leased_shard import LONGEST_PAUSE_LEASES, LeasedShard
from batchmill.worker.runner.narrowing import needs_narrowing

MAX_HOLDINGS = 256
_LOOK_SECONDS = 2.0
_MOST_LARGE_JOBS = 8  # on one worker at once: each keeps a shard in memory
_SMALL_JOB_LINES = 512


class ShardClaimer:
    def __init__(self, context: WorkerContext, changed: threading.Event) -> None:
        self.leased_shards: tuple[
            LeasedShard, ...
        ] = ()  # replaced, never changed, so any thread may read
        self.appetite = 0  # the unanswered lines to keep in hand
        self.keep_model_until = 0.0
        self.is_searching = False
        self.has_worked = False
        self._context = context
        self._changed = changed
        self._nudge = threading.Event()
        self._lock = threading.Lock()
        self._handles: dict[str, JobHandle] = {}  # by the job's token
        self._latest: LeasedShard | None = None
        self._declined: dict[str, float] = {}  # until when, by the job's token
        self._rivals = 0
        self._look_seconds = min(_LOOK_SECONDS, context.settings.lease_seconds / 3)
        self._looked_at = self._count_at = -math.inf

    def start(self) -> None:
        """Search until this worker holds nothing and can get nothing."""
        self.is_searching, self.has_worked = True, False
        threading.Thread(target=self._search, daemon=True).start()

    def is_hungry(self) -> bool:
        return self._backlog() < self.appetite

    def has_declined(self, listing: catalog.Listing) -> bool:
        return time.monotonic() < self._declined.get(listing.token, 0)

    def was_stuck(self, listing: catalog.Listing) -> bool:
        """Whether only damaged shards may be left of the job, by the latest look."""
        handle = self._handles.get(listing.token)
        return handle is not None and handle.is_stuck

    def nudge(self) -> None:
        self._nudge.set()

    def _search(self) -> None:
        try:
            while not self._context.stopping:
                self._nudge.clear()
                is_idle = not self.leased_shards
                try:
                    self._look_around(is_idle)
                    if self._take_one():
                        continue
                except StoreError as error:
                    self._context.count("store_error")
                    logs.warning("store_error", str(error))
                    self._looked_at = -math.inf
                if is_idle:
                    break
                self._nudge.wait(self._look_seconds)
        finally:
            self.is_searching = False
            self._changed.set()

    def _look_around(self, is_idle: bool) -> None:
        """Learn of new jobs, and give back the shards of those that are to stop."""
        context = self._context
        if not is_idle and time.monotonic() - self._looked_at < self._look_seconds:
            return
        self._looked_at = time.monotonic()
        listings = [listing for listing, _ in catalog.active(context.store, context.queue)]
        if listings:
            context.store.both(lambda: self._follow(listings, is_idle), self._count_rivals)
        else:
            self._handles = {}
        for leased in self._open():
            handle = leased.handle
            if leased.job.token in self._handles:
                with self._contained(leased.job.token, leased.job.id):
                    handle.refresh_state(self._look_seconds / 2)
            if leased.job.token not in self._handles or not handle.is_running(leased.model_index):
                leased.hand_back()
                self._changed.set()

    def _follow(self, listings: list[catalog.Listing], is_idle: bool) -> None:
        handles = {}
        for listing in listings:
            if handle := self._handles.get(listing.token) or self._meet(listing):
                handles[listing.token] = handle
                if is_idle:
                    handle.look_again()
        self._handles = handles

    def _count_rivals(self) -> None:
        context = self._context
        if not context.alone and time.monotonic() >= self._count_at:
            self._rivals = max(heartbeat.headcount(context.store, context.queue) - 1, 0)
            self._count_at = time.monotonic() + self._look_seconds * (crowding(self._rivals) - 1)

    def _meet(self, listing: catalog.Listing) -> JobHandle | None:
        if not self.has_declined(listing):
            with self._contained(listing.token, listing.id):
                job = catalog.resolve(self._context.store, listing)
                return JobHandle(self._context, job) if job else None
        return None

    @contextmanager
    def _contained(self, token: str, job_id: str) -> Iterator[None]:
        """Keep one job's trouble from the others. Only an outage of the store gets through."""
        pause = LONGEST_PAUSE_LEASES * self._context.settings.lease_seconds
        try:
            yield
        except JobNotFound:
            self._handles.pop(token, None)
        except StoreUnavailable:
            raise
        except StoreError as error:  # the store may refuse only this job's objects
            self._context.count("store_error")
            logs.warning("store_error", str(error), job=job_id)
        except (NewerFormat, Damaged) as error:
            self._decline(token, math.inf if isinstance(error, NewerFormat) else pause)
            logs.warning("declined", str(error), job=job_id)
        except Exception:
            self._decline(token, pause)
            logs.fault("job_fault", "A job could not be read.", job=job_id)

    def _decline(self, token: str, seconds: float) -> None:
        self._declined[token] = time.monotonic() + seconds
        self._handles.pop(token, None)

    def _take_one(self) -> bool:
        busy = self._open()
        if len(self.leased_shards) >= MAX_HOLDINGS or any(
            needs_narrowing(it.history) for it in busy
        ):
            return False
        may_switch = not busy or time.monotonic() >= self.keep_model_until
        for handle in sorted(self._handles.values(), key=lambda handle: handle.served_at):
            with self._contained(handle.job.token, handle.job.id):
                while lease := self._claim(handle, busy, may_switch):
                    if self._hold(handle, lease):
                        return True
        if busy and may_switch:
            self.keep_model_until = time.monotonic() + self._look_seconds
        return False

    def _claim(self, handle: JobHandle, busy: list[LeasedShard], may_switch: bool) -> Lease | None:
        held = {it.shard for it in self.leased_shards if it.job.token == handle.job.token}
        if not busy:  # a job that was met in this very look needs no second reading
            handle.refresh_state(0 if self.leased_shards else time.monotonic() - self._looked_at)
        handle.leave_to_others()
        models, latest = handle.wanted_models(), self._latest
        same = [model for model in models if latest and _is_same_model(latest, handle, model)]
        if not busy:
            return handle.claim(same, held, self._rivals) or handle.claim(
                models, held, self._rivals
            )
        if same and self._has_room_for(handle, busy):
            handle.refresh_state(self._look_seconds)
            if lease := handle.claim(set(same) & set(handle.wanted_models()), held, self._rivals):
                return lease
        is_switching = not all(_is_same_model(busy[-1], it.handle, it.model_index) for it in busy)
        if is_switching and not held and handle.job.total <= _SMALL_JOB_LINES:
            # The loaded model stays until the oldest shard ends, so a small job may still use it.
            loaded = [model for model in models if _is_same_model(busy[0], handle, model)]
            if loaded and (lease := handle.claim(loaded, held, self._rivals)):
                return lease
        if models != same and may_switch and not (held or is_switching):
            handle.refresh_state(self._look_seconds)
            if handle.is_stranded_without(same):
                return handle.claim(handle.wanted_models(), held, self._rivals)
        return None

    def _has_room_for(self, handle: JobHandle, busy: list[LeasedShard]) -> bool:
        share = math.ceil(len(handle.job.shards) / (1 + self._rivals))
        if sum(leased.job.token == handle.job.token for leased in busy) >= share:
            return False
        if self._backlog() < self.appetite:
            return True
        # The backlog is full, but each job is owed an equal share of it.
        jobs = len({handle.job.token, *(leased.job.token for leased in busy)})
        own = sum(it.unanswered for it in busy if it.job.token == handle.job.token)
        is_welcome = own or jobs <= _MOST_LARGE_JOBS or handle.job.total <= _SMALL_JOB_LINES
        return bool(is_welcome) and own < self.appetite / jobs

    def _hold(self, handle: JobHandle, lease: Lease) -> bool:
        try:
            lines = handle.begin(lease)
        except StoreError:
            _give_back(lease, None, 0)
            raise
        except Damaged as error:
            if not handle.state.ending:
                logs.warning("shard_damaged", str(error), job=handle.job.id, shard=lease.shard)
            lease.state.damage = str(error)
            handle.is_stuck = True  # until the next survey says otherwise
            _give_back(
                lease, str(error), LONGEST_PAUSE_LEASES * self._context.settings.lease_seconds
            )
            return False
        leased = LeasedShard(self._context, handle, lease)
        self._context.count("shard_claimed")
        logs.info(
            "shard_claimed",
            "A shard is claimed.",
            **leased.ids,
            lines=len(lines),
            attempt=lease.state.attempts,
        )
        with self._lock:
            leased.start(lines, self._let_go)
            self.leased_shards += (leased,)
        self.has_worked = True
        busy = self._open()
        if len(busy) < 2 or not _is_same_model(busy[0], handle, leased.model_index):
            self._latest = leased
        self._changed.set()
        return True

    def _let_go(self, leased: LeasedShard) -> None:
        """The last of a job's shards to leave this worker checks whether the job is over."""
        handle = leased.handle
        self._changed.set()
        self._nudge.set()
        try:
            siblings = [it for it in self.leased_shards if it.job.token == handle.job.token]
            is_last = all(it.is_settled for it in siblings) and not self._context.stopping
            if is_last and self._context.conclude and handle.may_be_over():
                self._context.conclude(handle.progress_reader.snapshot())
        except JobNotFound:
            pass
        except BatchmillError as error:
            logs.warning("assembly_delayed", str(error), job=handle.job.id)
        finally:
            with self._lock:
                self.leased_shards = tuple(it for it in self.leased_shards if it is not leased)
            self._nudge.set()
            self._changed.set()

    def _open(self) -> list[LeasedShard]:
        return [leased for leased in self.leased_shards if leased.is_open]

    def _backlog(self) -> int:
        return sum(leased.unanswered for leased in self._open())


def _give_back(lease: Lease, reason: str | None, pause: float) -> None:
    lease.release(reason, pause)
    with suppress(StoreError, LeaseLost):  # then it runs out
        lease.write()


def _is_same_model(leased: LeasedShard, handle: JobHandle, model: int) -> bool:
    ours, theirs = leased.model, handle.job.models[model]
    revisions = {leased.handle.revision(leased.model_index), handle.revision(model)} - {None}
    return len(revisions) < 2 and all(
        getattr(ours, name) == getattr(theirs, name) for name in ("location", "quantize", "dtype")
    )
