"""Decides which shard to lease next, in a thread of its own, before the engine runs out of work.

Jobs take turns, so a small one is not stuck behind a huge one. A worker takes no more than its
share of a job, so the job spreads over its peers. It keeps its model unless another job starves,
or has a higher priority.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from batchmill.jobs import errors, logs
from batchmill.jobs.options import MODEL_SETTINGS
from batchmill.jobs.state import catalog, heartbeat
from batchmill.jobs.state.lease import Lease
from batchmill.worker.runner import policy
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.job_handle import JobHandle, poll_slowdown
from batchmill.worker.runner.leased_shard import LeasedShard
from batchmill.worker.runner.priority import ClaimTurns, ModelTurn

_MAX_LEASES = 256
_POLL_SECONDS = 2.0
_MAX_LARGE_JOBS = 8  # of one priority or above, on one worker: each keeps a shard in memory


class ShardClaimer:
    """`changed` wakes the main thread as a shard comes, stores a checkpoint, closes or goes."""

    def __init__(self, context: WorkerContext, changed: threading.Event) -> None:
        self.shards: tuple[LeasedShard, ...] = ()  # in the order of claiming
        self.has_claimed = False  # since `start`
        self._context = context
        self._changed = changed
        self._wake = threading.Event()
        self._lock = threading.Lock()  # for replacing `shards`
        self._is_running = self._needed_work = False
        self._prefetch_lines = context.mode.first_lines
        self._handles: dict[str, JobHandle] = {}  # by the job's token
        self._declined: dict[str, float] = {}  # until when, by the job's token
        self._preferred: LeasedShard | None = None  # further shards should have this one's model
        self._peers = 0  # the queue's other workers
        self._poll_seconds = min(_POLL_SECONDS, context.settings.lease_seconds / 3)
        self._turns = ClaimTurns()
        self._model_turn = ModelTurn()
        self._polled_at = self._count_peers_at = self._consider_switch_at = -math.inf

    @property
    def is_busy(self) -> bool:
        return self._is_running or bool(self.shards)

    def start(self) -> None:
        """Start the thread, which ends when this worker holds no shard and can claim none."""
        self._is_running, self.has_claimed = True, False
        threading.Thread(target=self._run, daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def prefetch(self, lines: int) -> None:
        """Keep this many unanswered lines leased. The claimer wakes when they first drop below."""
        self._prefetch_lines = lines
        needs_work = self._needs_work()
        if needs_work and not self._needed_work:
            self._wake.set()
        self._needed_work = needs_work

    def note_load(self, seconds: float, leased: LeasedShard) -> None:
        """Claim no shard of another model for a while, unless the worker runs out of work."""
        now = time.monotonic()
        self._model_turn = ModelTurn(now, seconds, waited=now - leased.claimed_at)

    def has_declined(self, listing: catalog.Listing) -> bool:
        return time.monotonic() < self._declined.get(listing.token, 0)

    def was_stuck(self, listing: catalog.Listing) -> bool:
        """Whether only damaged shards may be left of the job, by the latest scan."""
        handle = self._handles.get(listing.token)
        return handle is not None and handle.is_stuck

    def _run(self) -> None:
        try:
            while not self._context.stopping:
                self._wake.clear()
                is_idle = not self.shards
                try:
                    if is_idle or time.monotonic() - self._polled_at >= self._poll_seconds:
                        self._poll_jobs(is_idle)
                    if self._claim_one():
                        continue
                except errors.StoreError as error:
                    self._context.count("store_error")
                    logs.warning("store_error", str(error))
                    self._polled_at = -math.inf
                if is_idle:
                    break
                self._wake.wait(self._poll_seconds)
        finally:
            self._is_running = False
            self._changed.set()

    def _poll_jobs(self, is_idle: bool) -> None:
        """Learn of new jobs, and hand back the shards of those that are to stop."""
        context = self._context
        self._polled_at = time.monotonic()
        if listings := [listing for listing, _ in catalog.active(context.store, context.queue)]:
            context.store.both(lambda: self._update_handles(listings, is_idle), self._count_peers)
        else:
            self._handles = {}
        for leased in self._open_shards():
            handle = leased.handle
            if leased.job.token in self._handles:
                with self._contain_errors(leased.job.token, leased.job.id):
                    handle.refresh_state(self._poll_seconds / 2)
            if leased.job.token not in self._handles or not handle.is_running(leased.model_index):
                leased.hand_back()
                self._changed.set()

    def _update_handles(self, listings: list[catalog.Listing], is_idle: bool) -> None:
        handles = {}
        for listing in listings:
            if handle := self._handles.get(listing.token) or self._new_handle(listing):
                handles[listing.token] = handle
                if is_idle:
                    handle.expire_scan()
        self._handles = handles

    def _new_handle(self, listing: catalog.Listing) -> JobHandle | None:
        if not self.has_declined(listing):
            with self._contain_errors(listing.token, listing.id):
                job = catalog.resolve(self._context.store, listing)
                return JobHandle(self._context, job) if job else None
        return None

    def _count_peers(self) -> None:
        if time.monotonic() >= self._count_peers_at:
            self._peers = max(heartbeat.headcount(self._context.store, self._context.queue) - 1, 0)
            skipped_polls = poll_slowdown(self._peers) - 1
            self._count_peers_at = time.monotonic() + self._poll_seconds * skipped_polls

    @contextmanager
    def _contain_errors(self, token: str, job_id: str) -> Iterator[None]:
        """Keep one job's errors from the other jobs. Only an outage of the store gets through."""
        pause = policy.MAX_PAUSE_LEASES * self._context.settings.lease_seconds
        try:
            yield
        except errors.JobNotFound:
            self._handles.pop(token, None)
        except errors.StoreUnavailable:
            raise
        except errors.StoreError as error:  # the store may refuse only this job's objects
            self._context.count("store_error")
            logs.warning("store_error", str(error), job=job_id)
        except (errors.NewerFormat, errors.Damaged) as error:
            self._decline(token, math.inf if isinstance(error, errors.NewerFormat) else pause)
            logs.warning("declined", str(error), job=job_id)
        except Exception:
            self._decline(token, pause)
            logs.fault("job_fault", "A job could not be read.", job=job_id)

    def _decline(self, token: str, seconds: float) -> None:
        self._declined[token] = time.monotonic() + seconds
        self._handles.pop(token, None)

    def _claim_one(self) -> bool:
        busy = self._open_shards()
        is_isolating = any(policy.needs_isolation(leased.claimed) for leased in busy)
        if is_isolating or len(self.shards) >= _MAX_LEASES:
            return False
        may_switch = time.monotonic() >= self._consider_switch_at
        handles = self._handles.values()
        turns = self._turns.order({handle.weight for handle in handles})
        for handle in sorted(handles, key=lambda it: (turns.index(it.weight), it.claimed_at)):
            with self._contain_errors(handle.job.token, handle.job.id):
                while lease := self._claim_from(handle, busy, may_switch):
                    if self._start_shard(handle, lease):
                        return True
        if busy and may_switch:
            self._consider_switch_at = time.monotonic() + self._poll_seconds
        return False

    def _claim_from(
        self, handle: JobHandle, busy: list[LeasedShard], may_switch: bool
    ) -> Lease | None:
        held = {leased.shard for leased in self.shards if leased.job.token == handle.job.token}
        if not busy:  # a job that this very poll has found needs no second read
            handle.refresh_state(0 if self.shards else time.monotonic() - self._polled_at)
        handle.leave_forbidden_models()
        models, preferred = handle.wanted_models(), self._preferred
        same = [model for model in models if preferred and _is_same_model(preferred, handle, model)]
        if not busy:
            return handle.claim(same, held, self._peers) or handle.claim(models, held, self._peers)
        if same and self._has_room_for(handle, busy):
            handle.refresh_state(self._poll_seconds)
            if lease := handle.claim(set(same) & set(handle.wanted_models()), held, self._peers):
                return lease
        if held:
            return None
        if not all(_is_same_model(busy[-1], other.handle, other.model_index) for other in busy):
            # A switch of models is under way, but until then a small job may use the loaded one.
            loaded = [model for model in models if _is_same_model(busy[0], handle, model)]
            return handle.claim(loaded, held, self._peers) if handle.is_small else None
        weight = max(leased.handle.weight for leased in busy)
        if handle.weight < weight and all(leased.awaited for leased in busy):
            return None  # their turn has yet to begin
        has_had_turn = time.monotonic() >= self._model_turn.ends_at(weight, handle.weight)
        if models != same and may_switch and has_had_turn:
            handle.refresh_state(self._poll_seconds)
            if handle.needs_switch(same, outranks=handle.weight > weight):
                return handle.claim(handle.wanted_models(), held, self._peers)
        return None

    def _has_room_for(self, handle: JobHandle, busy: list[LeasedShard]) -> bool:
        own = [leased for leased in busy if leased.job.token == handle.job.token]
        if len(own) >= math.ceil(len(handle.job.shards) / (1 + self._peers)):
            return False
        if self._needs_work():
            return True
        # Enough lines are leased, but each job is owed its share of them.
        weights = {it.job.token: it.weight for it in (handle, *(leased.handle for leased in busy))}
        rivals = sum(weight >= handle.weight for weight in weights.values())
        lines = sum(leased.load for leased in own)
        may_join = lines > 0 or rivals <= _MAX_LARGE_JOBS or handle.is_small
        return may_join and lines < self._prefetch_lines * handle.weight / sum(weights.values())

    def _start_shard(self, handle: JobHandle, lease: Lease) -> bool:
        if (work := handle.read_work(lease)) is None:
            return False
        lines, candidates = work
        leased = LeasedShard(self._context, handle, lease, lines, candidates)
        self._context.count("shard_claimed")
        facts = {"lines": len(lines), "attempt": leased.claimed.attempts}
        logs.info("shard_claimed", "A shard is claimed.", **leased.ids, **facts)
        with self._lock:
            leased.start(self._changed.set, self._on_shard_end)
            self.shards += (leased,)
        self.has_claimed = True
        self._turns.note_claim(handle.weight)
        busy = self._open_shards()
        if len(busy) < 2 or not _is_same_model(busy[0], handle, leased.model_index):
            self._preferred = leased
        self._changed.set()
        return True

    def _on_shard_end(self, ended: LeasedShard) -> None:
        """This runs in the shard's thread. A job's last shard here ends the job, if it is over."""
        context, handle = self._context, ended.handle
        self._changed.set()
        self._wake.set()
        try:
            siblings = [leased for leased in self.shards if leased.job.token == handle.job.token]
            is_last = all(leased.has_ended for leased in siblings) and not context.stopping
            if is_last and context.end_job and handle.may_be_over():
                context.end_job(handle.progress_reader.snapshot())
        except errors.JobNotFound:
            pass
        except errors.BatchmillError as error:
            logs.warning("assembly_delayed", str(error), job=handle.job.id)
        finally:
            with self._lock:
                self.shards = tuple(leased for leased in self.shards if leased is not ended)
            self._wake.set()
            self._changed.set()

    def _open_shards(self) -> list[LeasedShard]:
        return [leased for leased in self.shards if leased.is_open]

    def _needs_work(self) -> bool:
        return sum(leased.load for leased in self._open_shards()) < self._prefetch_lines


def _is_same_model(leased: LeasedShard, handle: JobHandle, model: int) -> bool:
    ours, theirs = leased.model, handle.job.models[model]
    revisions = {leased.handle.revision(leased.model_index), handle.revision(model)} - {None}
    settings = "location", *MODEL_SETTINGS
    return len(revisions) < 2 and all(getattr(ours, n) == getattr(theirs, n) for n in settings)
