"""Decides which shard to take next, in a thread of its own, before the engine runs dry.

Jobs take turns, so a small one is not stuck behind a huge one. A worker takes no more than its
share of a job, so the job spreads. And it keeps to its model unless another has nobody at all.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchmill.jobs import catalog, logs, presence
from batchmill.jobs.errors import (
    BatchmillError,
    Damaged,
    JobNotFound,
    NewerFormat,
    StoreError,
    StoreUnavailable,
)
from batchmill.jobs.leases import Lease, LeaseLost
from batchmill.worker.runner.holding import LONGEST_PAUSE_LEASES, Holding
from batchmill.worker.runner.leads import Lead, crowding
from batchmill.worker.runner.narrowing import needs_narrowing
from batchmill.worker.runner.shift import Shift

MAX_HOLDINGS = 256
_LOOK_SECONDS = 2.0
_MOST_LARGE_JOBS = 8  # on one worker at once: each keeps a shard in memory
_SMALL_JOB_LINES = 512


class Scout:
    def __init__(self, shift: Shift, changed: threading.Event) -> None:
        self.holdings: tuple[Holding, ...] = ()  # replaced, never changed, so any thread may read
        self.appetite = 0  # the unanswered lines to keep in hand
        self.keep_model_until = 0.0
        self.is_searching = False
        self.has_worked = False
        self._shift = shift
        self._changed = changed
        self._nudge = threading.Event()
        self._lock = threading.Lock()
        self._leads: dict[str, Lead] = {}  # by the job's token
        self._latest: Holding | None = None
        self._declined: dict[str, float] = {}  # until when, by the job's token
        self._rivals = 0
        self._look_seconds = min(_LOOK_SECONDS, shift.settings.lease_seconds / 3)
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
        lead = self._leads.get(listing.token)
        return lead is not None and lead.is_stuck

    def nudge(self) -> None:
        self._nudge.set()

    def _search(self) -> None:
        try:
            while not self._shift.stopping:
                self._nudge.clear()
                is_idle = not self.holdings
                try:
                    self._look_around(is_idle)
                    if self._take_one():
                        continue
                except StoreError as error:
                    self._shift.count("store_error")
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
        shift = self._shift
        if not is_idle and time.monotonic() - self._looked_at < self._look_seconds:
            return
        self._looked_at = time.monotonic()
        listings = [listing for listing, _ in catalog.active(shift.store, shift.queue)]
        if listings:
            shift.store.both(lambda: self._follow(listings, is_idle), self._count_rivals)
        else:
            self._leads = {}
        for holding in self._open():
            lead = holding.lead
            if holding.job.token in self._leads:
                with self._contained(holding.job.token, holding.job.id):
                    lead.refresh_state(self._look_seconds / 2)
            if holding.job.token not in self._leads or not lead.is_running(holding.model_index):
                holding.hand_back()
                self._changed.set()

    def _follow(self, listings: list[catalog.Listing], is_idle: bool) -> None:
        leads = {}
        for listing in listings:
            if lead := self._leads.get(listing.token) or self._meet(listing):
                leads[listing.token] = lead
                if is_idle:
                    lead.look_again()
        self._leads = leads

    def _count_rivals(self) -> None:
        shift = self._shift
        if not shift.alone and time.monotonic() >= self._count_at:
            self._rivals = max(presence.headcount(shift.store, shift.queue) - 1, 0)
            self._count_at = time.monotonic() + self._look_seconds * (crowding(self._rivals) - 1)

    def _meet(self, listing: catalog.Listing) -> Lead | None:
        if not self.has_declined(listing):
            with self._contained(listing.token, listing.id):
                job = catalog.resolve(self._shift.store, listing)
                return Lead(self._shift, job) if job else None
        return None

    @contextmanager
    def _contained(self, token: str, job_id: str) -> Iterator[None]:
        """Keep one job's trouble from the others. Only an outage of the store gets through."""
        pause = LONGEST_PAUSE_LEASES * self._shift.settings.lease_seconds
        try:
            yield
        except JobNotFound:
            self._leads.pop(token, None)
        except StoreUnavailable:
            raise
        except StoreError as error:  # the store may refuse only this job's objects
            self._shift.count("store_error")
            logs.warning("store_error", str(error), job=job_id)
        except (NewerFormat, Damaged) as error:
            self._decline(token, math.inf if isinstance(error, NewerFormat) else pause)
            logs.warning("declined", str(error), job=job_id)
        except Exception:
            self._decline(token, pause)
            logs.fault("job_fault", "A job could not be read.", job=job_id)

    def _decline(self, token: str, seconds: float) -> None:
        self._declined[token] = time.monotonic() + seconds
        self._leads.pop(token, None)

    def _take_one(self) -> bool:
        busy = self._open()
        if len(self.holdings) >= MAX_HOLDINGS or any(needs_narrowing(it.history) for it in busy):
            return False
        may_switch = not busy or time.monotonic() >= self.keep_model_until
        for lead in sorted(self._leads.values(), key=lambda lead: lead.served_at):
            with self._contained(lead.job.token, lead.job.id):
                while lease := self._claim(lead, busy, may_switch):
                    if self._hold(lead, lease):
                        return True
        if busy and may_switch:
            self.keep_model_until = time.monotonic() + self._look_seconds
        return False

    def _claim(self, lead: Lead, busy: list[Holding], may_switch: bool) -> Lease | None:
        held = {it.shard for it in self.holdings if it.job.token == lead.job.token}
        if not busy:  # a job that was met in this very look needs no second reading
            lead.refresh_state(0 if self.holdings else time.monotonic() - self._looked_at)
        lead.leave_to_others()
        models, latest = lead.wanted_models(), self._latest
        same = [model for model in models if latest and _is_same_model(latest, lead, model)]
        if not busy:
            return lead.claim(same, held, self._rivals) or lead.claim(models, held, self._rivals)
        if same and self._has_room_for(lead, busy):
            lead.refresh_state(self._look_seconds)
            if lease := lead.claim(set(same) & set(lead.wanted_models()), held, self._rivals):
                return lease
        is_switching = not all(_is_same_model(busy[-1], it.lead, it.model_index) for it in busy)
        if models != same and may_switch and not (held or is_switching):
            lead.refresh_state(self._look_seconds)
            if lead.is_stranded_without(same):
                return lead.claim(lead.wanted_models(), held, self._rivals)
        return None

    def _has_room_for(self, lead: Lead, busy: list[Holding]) -> bool:
        share = math.ceil(len(lead.job.shards) / (1 + self._rivals))
        if sum(holding.job.token == lead.job.token for holding in busy) >= share:
            return False
        if self._backlog() < self.appetite:
            return True
        # The backlog is full, but each job is owed an equal share of it.
        jobs = len({lead.job.token, *(holding.job.token for holding in busy)})
        own = sum(it.unanswered for it in busy if it.job.token == lead.job.token)
        is_welcome = own or jobs <= _MOST_LARGE_JOBS or lead.job.total <= _SMALL_JOB_LINES
        return bool(is_welcome) and own < self.appetite / jobs

    def _hold(self, lead: Lead, lease: Lease) -> bool:
        try:
            lines = lead.begin(lease)
        except StoreError:
            _give_back(lease, None, 0)
            raise
        except Damaged as error:
            if not lead.state.ending:
                logs.warning("shard_damaged", str(error), job=lead.job.id, shard=lease.shard)
            lease.state.damage = str(error)
            lead.is_stuck = True  # until the next survey says otherwise
            _give_back(lease, str(error), LONGEST_PAUSE_LEASES * self._shift.settings.lease_seconds)
            return False
        holding = Holding(self._shift, lead, lease)
        self._shift.count("shard_claimed")
        logs.info(
            "shard_claimed",
            "A shard is claimed.",
            **holding.ids,
            lines=len(lines),
            attempt=lease.state.attempts,
        )
        with self._lock:
            holding.start(lines, self._let_go)
            self.holdings += (holding,)
        self._latest, self.has_worked = holding, True
        self._changed.set()
        return True

    def _let_go(self, holding: Holding) -> None:
        """The last of a job's shards to leave this worker checks whether the job is over."""
        lead = holding.lead
        self._changed.set()
        self._nudge.set()
        try:
            siblings = [it for it in self.holdings if it.job.token == lead.job.token]
            is_last = all(it.is_settled for it in siblings) and not self._shift.stopping
            if is_last and self._shift.conclude and lead.may_be_over():
                self._shift.conclude(lead.ledger.survey())
        except JobNotFound:
            pass
        except BatchmillError as error:
            logs.warning("assembly_delayed", str(error), job=lead.job.id)
        finally:
            with self._lock:
                self.holdings = tuple(it for it in self.holdings if it is not holding)
            self._nudge.set()
            self._changed.set()

    def _open(self) -> list[Holding]:
        return [holding for holding in self.holdings if holding.is_open]

    def _backlog(self) -> int:
        return sum(holding.unanswered for holding in self._open())


def _give_back(lease: Lease, reason: str | None, pause: float) -> None:
    lease.release(reason, pause)
    with suppress(StoreError, LeaseLost):  # then it runs out
        lease.write()


def _is_same_model(holding: Holding, lead: Lead, model: int) -> bool:
    ours, theirs = holding.model, lead.job.models[model]
    revisions = {holding.lead.revision(holding.model_index), lead.revision(model)} - {None}
    return len(revisions) < 2 and all(
        getattr(ours, name) == getattr(theirs, name) for name in ("location", "quantize", "dtype")
    )
