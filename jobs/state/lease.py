"""A shard's lease: the one document that says who may work on it and which records count.

    state    meaning                                     entered by
    free     Any worker may claim it.                    `release`, `unblock`, or time running out
    held     One worker runs it, until `until`.          `claim`; each `write` renews it
    paused   It was handed back, and waits for `until`.  `release` with a pause
    blocked  The shard's input cannot be read.           `block`
    done     Every line has a record. This is final.     the last `add_records`

A holder also records facts, which leave the state as it is: `add_records`, `start_over`,
`report`, `report_loaded`, `name_suspects` and `forget_crashes`. `ShardState` is frozen to other
modules.

Records are first stored under a name of their own, and count only once the lease lists them.
Each write of the lease is conditional on the last, so a holder that was replaced is fenced out,
whatever its clock says.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from batchmill.jobs.errors import Damaged, NewerFormat, StoreError
from batchmill.jobs.records import Line, Recorded, pack_records
from batchmill.jobs.state import shard_files
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import Job
from batchmill.jobs.state.shard_files import read_checkpoint, read_shard
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document, new_token

_LONGEST_DEFAULT_SECONDS = 330  # of a lease or a pause, for a release that stored no length

CheckpointName = Annotated[str, Field(pattern=shard_files.CHECKPOINT_NAME.pattern)]
Awaited = Literal["load", "switch"]  # its model's load, or before that the end of another's lines


class LeaseLost(Exception):
    """Another worker has the shard now, or the job has been deleted."""


class Sighting(NamedTuple):
    """When a reader first saw a lease that a wrong clock dated too far ahead.

    The lease runs out one length after that, unless a holder that is still alive renews it.
    """

    until: float
    seen_at: float


class Pace(BaseModel, frozen=True, allow_inf_nan=False):
    """How fast one worker gets through a job. A prompt's token counts as a part of a token."""

    at: float
    tokens_a_second: float = Field(gt=0)  # of late, on all its shards of the job
    tokens_a_line: float  # expected of a line that has not begun
    tokens_left: float | None = None  # in this shard, once its lines have begun


class Report(BaseModel, frozen=True):
    """What a holder says of its work on a shard."""

    awaited: Awaited | None = None
    pace: Pace | None = None


class ShardState(Document):
    """A lease as it is stored."""

    model_config = ConfigDict(frozen=True)

    holder: str | None = None
    token: str = ""  # of the latest claim
    writes: int = 0
    until: float = 0  # when the lease runs out, or a hand-back's pause ends
    done: bool = False
    checkpoints: list[CheckpointName] = Field(default_factory=list)
    tally: Counts = Field(default_factory=Counts)  # of the records in those checkpoints
    attempts: int = 0  # claims since the last checkpoint, but for those that were handed back
    hand_backs: int = 0  # those with a reason, since the last checkpoint
    waiting_reason: str | None = None
    # The holder's fallbacks, keyed by its name, as the first release claims without clearing them.
    warnings: dict[str, list[str]] = Field(default_factory=dict)
    narrowing: bool = False  # whether the shard runs in isolation, to find a poison line
    suspects: list[int] = Field(default_factory=list)  # in isolation: the lines that are running
    strikes: int = 0  # how many workers have died while running just these
    # The lease's length in seconds, keyed by the claim's token for the same reason.
    lengths: dict[str, float] = Field(default_factory=dict)
    sighting: Sighting | None = None
    # Checkpoints that ceased to count after damage. They serve if the job ends before a new run.
    salvaged: list[CheckpointName] = Field(default_factory=list)
    damage: str | None = None  # the `waiting_reason`, if it is that the shard cannot be read
    # The holder's report, keyed by the claim's token, as the first release keeps what it finds.
    reports: dict[str, Report] = Field(default_factory=dict, exclude_if=lambda it: not it)

    def is_held(self) -> bool:
        return self.holder is not None and not self._has_run_out()

    def is_running(self) -> bool:
        """Whether its lines are in a worker's engine, as far as the holder has said."""
        return self.is_held() and not self.waiting_reason and not self.awaited()

    def current_report(self) -> Report:
        return (self.is_held() and self.reports.get(self.token)) or Report()

    def awaited(self) -> Awaited | None:
        return self.current_report().awaited

    @property
    def written_at(self) -> float:
        """When it was last renewed, or handed back with a pause."""
        return self.until - self.lengths.get(self.token, 0)

    def is_free(self) -> bool:
        return not self.done and not self.is_blocked() and self._has_run_out()

    def is_blocked(self) -> bool:
        return self.damage is not None and (self.holder, self.waiting_reason) == (None, self.damage)

    def needs_sighting(self) -> bool:
        return not self.done and self._is_far_ahead(self.until) and self._seen_at() is None

    @property
    def _length(self) -> float:
        return self.lengths.get(self.token, _LONGEST_DEFAULT_SECONDS)

    def _is_far_ahead(self, moment: float) -> bool:
        return moment > time.time() + 2 * self._length

    def _seen_at(self) -> float | None:
        seen = self.sighting
        is_valid = seen and seen.until == self.until and not self._is_far_ahead(seen.seen_at)
        return seen.seen_at if seen and is_valid else None

    def _has_run_out(self) -> bool:
        if (seen_at := self._seen_at()) is not None and self._is_far_ahead(self.until):
            return time.time() >= seen_at + self._length
        return time.time() >= self.until


class _Draft(ShardState):
    """The writable form of a lease, which never leaves this module."""

    model_config = ConfigDict(frozen=False)

    def expire_in(self, seconds: float) -> None:
        self.until, self.lengths, self.sighting = time.time() + seconds, {self.token: seconds}, None


def read_lease(store: Store, job: Job, shard: int) -> tuple[ShardState | None, str | None]:
    """Return the lease and its version. A damaged one is replaced, so that the shard runs again."""

    def rebuild() -> ShardState:
        salvaged = shard_files.stored_checkpoints(store, job, shard)
        return ShardState(token=new_token(), salvaged=salvaged)

    key = job.lease_key(shard)
    state, version = ShardState.read_versioned(store, key, rebuild)
    if state and state.needs_sighting():
        state = state.model_copy(update={"sighting": Sighting(state.until, time.time())})
        with suppress(StoreError):
            version = store.swap(key, state.encode(), version) or version
    return state, version


def unblock(store: Store, job: Job, shard: int) -> None:
    """Let workers claim a shard that could not be read. Raises Damaged if it still cannot."""

    def change(state: _Draft) -> None:
        if state.is_blocked():
            state.damage, state.waiting_reason, state.until = None, None, 0

    read_shard(store, job, shard)
    _Draft.update(store, job.lease_key(shard), change)


class Lease:
    """One claim of one shard, for one thread at a time. Changes take effect with `write`."""

    def __init__(self, store: Store, job: Job, shard: int, state: _Draft, seconds: float) -> None:
        self.job = job
        self.shard = shard
        self.written_at = 0.0
        self._store = store
        self._state = state
        self._seconds = seconds
        self._version: str | None = None
        self._key = job.lease_key(shard)
        self._latency = 0.0  # of the latest call to the store

    @classmethod
    def claim(
        cls,
        store: Store,
        job: Job,
        shard: int,
        holder: str,
        seconds: float,
        *,
        untouched: bool = False,
        force: bool = False,
        latency: float = 0,
        pace: Pace | None = None,
    ) -> Self | None:
        """Take the shard if it is free. `untouched` saves a read; `force` ignores the clock."""
        found, version = (None, None) if untouched else read_lease(store, job, shard)
        state = _Draft.model_validate(found.model_dump()) if found else _Draft()
        if state.done or not (force or state.is_free()):
            return None
        state.holder, state.token, state.warnings, state.damage = holder, new_token(), {}, None
        state.expire_in(_lease_length(seconds, latency))
        state.attempts += 1
        lease = cls(store, job, shard, state, seconds)
        lease.report(Report(pace=pace))  # a quick shard is done before its first renewal
        lease._version = lease._swap(version)
        return lease if lease._version else None

    @property
    def state(self) -> ShardState:
        """A copy of the lease, with the changes that are yet to be written."""
        return ShardState.model_validate(self._state.model_dump())

    def unrecorded_lines(self) -> list[Line]:
        """Raises Damaged unless the shard is whole, and the checkpoints are as the lease says."""
        store, job, state = self._store, self.job, self._state
        recorded: set[int] = set()
        for group in shard_files.few_at_a_time((self.shard, name) for name in state.checkpoints):
            for records in store.map(lambda place: read_checkpoint(store, job, *place), group):
                recorded.update(record.number for record in records)
        lines = read_shard(store, job, self.shard)
        left = [line for line in lines if line.number not in recorded]
        if not left or not len(lines) - len(left) == len(recorded) == state.tally.lines:
            raise Damaged(f"{store.address}/{self._key} does not agree with its checkpoints.")
        return left

    def start_over(self) -> list[Line]:
        """Discount the shard's checkpoints, and return all its lines."""
        lines = read_shard(self._store, self.job, self.shard)
        self._state.salvaged += self._state.checkpoints
        self._state.checkpoints, self._state.tally = [], Counts()
        return lines

    def add_records(self, records: Sequence[Recorded], counts: Counts) -> None:
        """Store a checkpoint, and list it in the lease."""
        data = pack_records(records)
        name = shard_files.checkpoint_name(data)
        self._store.put(self.job.checkpoint_key(self.shard, name), data)
        state = self._state
        state.checkpoints.append(name)
        state.tally.add(counts)
        state.attempts = state.hand_backs = 0
        state.waiting_reason = None
        state.done = state.tally.lines == self.job.shards[self.shard].lines
        if state.done:
            state.holder = None

    def report(self, report: Report) -> None:
        is_held = self._state.holder is not None
        self._state.reports = {self._state.token: report} if is_held and report != Report() else {}

    def report_loaded(self, warnings: list[str]) -> None:
        """Record that the shard no longer waits for its model, and why the model will be slow."""
        self._state.waiting_reason = None
        if warnings and self._state.holder:
            self._state.warnings = {self._state.holder: warnings}

    def name_suspects(self, lines: list[int], strikes: int) -> None:
        """Record the lines that are about to run, for the next holder if this one dies."""
        self._state.narrowing, self._state.suspects, self._state.strikes = True, lines, strikes

    def forget_crashes(self) -> None:
        """Record that the earlier holder was slow and not dead, so that no line is blamed."""
        self._state.attempts, self._state.suspects = 1, []

    def release(self, reason: str | None, pause: float) -> None:
        """Hand the shard back. That does not count as an attempt."""
        state = self._state
        if state.holder is not None:
            state.holder, state.waiting_reason, state.suspects = None, reason, []
            state.expire_in(pause)
            if not pause:
                state.until = 0  # which is past by any clock
            state.attempts = max(state.attempts - 1, 0)
            state.hand_backs += reason is not None

    def block(self, damage: str, pause: float) -> None:
        """Hand back a shard that cannot be read. Only earlier releases retry after the pause."""
        self._state.damage = damage
        self.release(damage, pause)

    def write(self) -> None:
        """Publish the changes and renew the lease. After a StoreError, just call it again."""
        self._state.writes += 1
        if self._state.holder is not None:
            self._state.expire_in(_lease_length(self._seconds, self._latency))
        while not (version := self._swap(self._version)):
            try:
                current, self._version = ShardState.read_versioned(self._store, self._key)
            except Damaged as damage:  # this holder's own copy is whole
                self._version = damage.version
                continue
            except NewerFormat:
                raise LeaseLost from None
            # If the token is still ours, an earlier write landed though it seemed to fail.
            if current is None or current.token != self._state.token:
                self._delete_unlisted_checkpoints(current)
                raise LeaseLost
        self._version = version

    def _swap(self, version: str | None) -> str | None:
        self.written_at = time.monotonic()
        version = self._store.swap(self._key, self._state.encode(), version)
        self._latency = time.monotonic() - self.written_at
        return version

    def _delete_unlisted_checkpoints(self, current: ShardState | None) -> None:
        listed = [*current.checkpoints, *current.salvaged] if current else []
        for name in set(self._state.checkpoints).difference(listed):
            with suppress(StoreError):
                self._store.delete(self.job.checkpoint_key(self.shard, name))


def _lease_length(seconds: float, latency: float) -> float:
    """A lease is longer on a slow store, where workers would otherwise oust each other for ever."""
    return seconds + min(6 * latency, 10 * seconds)
