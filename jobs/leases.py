"""A shard's lease: the one document that says who may work on it and which records count.

Records are first written under a name of their own, and count only once the lease lists them.
Each write of the lease is conditional on the last, so a holder that was replaced is fenced out,
whatever its clock says.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

from pydantic import Field

from batchmill.jobs.documents import Document, new_token
from batchmill.jobs.errors import StoreError, UnknownFormat
from batchmill.jobs.job import Job
from batchmill.jobs.records import (
    Line,
    Recorded,
    pack_records,
    unpack_lines,
    unpack_records,
)
from batchmill.jobs.store import Store
from batchmill.jobs.tally import Tally


def lease_length(seconds: float, latency: float) -> float:
    """Longer on a slow store, where workers would otherwise oust each other for ever."""
    return seconds + min(6 * latency, 10 * seconds)


class LeaseLost(Exception):
    """Another worker has the shard now, or the job has been deleted."""


class MissingPiece(UnknownFormat):
    """Part of a job's work is not in the store."""


class ShardState(Document):
    holder: str | None = None
    token: str = ""  # of the latest claim
    writes: int = 0
    until: float = 0  # when the lease runs out, or a hand-back's pause ends
    done: bool = False
    checkpoints: list[str] = Field(default_factory=list)
    tally: Tally = Field(default_factory=Tally)
    attempts: int = 0  # claims since the last checkpoint, but for those that were handed back
    hand_backs: int = 0  # likewise since the last checkpoint
    waiting_reason: str | None = None
    # Why the holder is slow, under its name: an earlier release keeps this field when it claims.
    warnings: dict[str, list[str]] = Field(default_factory=dict)
    narrowing: bool = False
    suspects: list[int] = Field(default_factory=list)  # while narrowing: the lines running
    strikes: int = 0  # the deaths of workers that ran just these

    def is_held(self) -> bool:
        return self.holder is not None and time.time() < self.until

    def is_free(self) -> bool:
        return not self.done and time.time() >= self.until


def read_piece(store: Store, key: str) -> bytes:
    if found := store.get(key):
        return found.data
    raise MissingPiece(
        f"{store.address}/{key} has been deleted, and the job needs it. Restore it, or else "
        "delete the job and submit it again."
    )


def read_shard(store: Store, job: Job, shard: int) -> Iterator[Line]:
    return unpack_lines(read_piece(store, job.shard_key(shard)))


def read_records(store: Store, job: Job, shard: int, checkpoint: str) -> Iterator[Recorded]:
    return unpack_records(read_piece(store, job.checkpoint_key(shard, checkpoint)))


class Lease:
    """One claim of one shard, for use by one thread. Changes to `state` go out with `write`."""

    def __init__(
        self, store: Store, job: Job, shard: int, state: ShardState, seconds: float
    ) -> None:
        self.job = job
        self.shard = shard
        self.state = state
        self.written_at = 0.0
        self._store = store
        self._seconds = seconds
        self._version: str | None = None
        self._key = job.lease_key(shard)
        self._latency = 0.0  # of the latest call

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
    ) -> Self | None:
        """Take the shard if it is free. `untouched` saves a read; `force` ignores the clock."""
        key = job.lease_key(shard)
        state, version = (None, None) if untouched else ShardState.read_versioned(store, key)
        state = state or ShardState()
        if state.done or not (force or state.is_free()):
            return None
        state.holder, state.token, state.warnings = holder, new_token(), {}
        state.until = time.time() + lease_length(seconds, latency)
        state.attempts += 1
        lease = cls(store, job, shard, state, seconds)
        lease._version = lease._swap(version)
        return lease if lease._version else None

    def unrecorded_lines(self) -> list[Line]:
        def numbers_in(checkpoint: str) -> list[int]:
            return [it.number for it in read_records(self._store, self.job, self.shard, checkpoint)]

        recorded = set().union(*self._store.map(numbers_in, self.state.checkpoints))
        lines = read_shard(self._store, self.job, self.shard)
        return [line for line in lines if line.number not in recorded]

    def start_over(self) -> list[Line]:
        """All the shard's lines. Its checkpoints cease to count with the next write."""
        lines = list(read_shard(self._store, self.job, self.shard))
        self.state.checkpoints, self.state.tally = [], Tally()
        return lines

    def stage(self, records: Sequence[Recorded], tally: Tally) -> None:
        """Store records, which will count from the next write."""
        name = new_token()  # never reused: a write that seemed to fail may still land
        self._store.put(self.job.checkpoint_key(self.shard, name), pack_records(records))
        state = self.state
        state.checkpoints.append(name)
        state.tally.add(tally)
        state.attempts = state.hand_backs = 0
        state.waiting_reason = None
        state.done = state.tally.lines == self.job.shards[self.shard].lines
        if state.done:
            state.holder = None

    def release(self, reason: str | None, pause: float) -> None:
        """Give the shard up with the next write. That does not count as an attempt."""
        state = self.state
        if state.holder is not None:
            state.holder, state.waiting_reason, state.suspects = None, reason, []
            state.until = time.time() + pause if pause else 0
            state.attempts = max(state.attempts - 1, 0)
            state.hand_backs += reason is not None

    def write(self) -> None:
        """Publish the state and renew the lease. After a StoreError, just call it again."""
        self.state.writes += 1
        if self.state.holder is not None:
            self.state.until = time.time() + lease_length(self._seconds, self._latency)
        while not (version := self._swap(self._version)):
            current, self._version = ShardState.read_versioned(self._store, self._key)
            # If the token is still ours, an earlier write landed though it seemed to fail.
            if current is None or current.token != self.state.token:
                self._remove_strays(current)
                raise LeaseLost
        self._version = version

    def _swap(self, version: str | None) -> str | None:
        self.written_at = time.monotonic()
        version = self._store.swap(self._key, self.state.encode(), version)
        self._latency = time.monotonic() - self.written_at
        return version

    def _remove_strays(self, current: ShardState | None) -> None:
        for name in set(self.state.checkpoints) - set(current.checkpoints if current else ()):
            with suppress(StoreError):
                self._store.delete(self.job.checkpoint_key(self.shard, name))
