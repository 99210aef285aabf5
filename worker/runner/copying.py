"""Lines that get a copy of an answer: an earlier job's, or an identical request's in their own."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import orjson

from batchmill.jobs.endpoints import parse_request
from batchmill.jobs.endpoints.base import Request
from batchmill.jobs.endpoints.identity import request_digest
from batchmill.jobs.records import Line
from batchmill.jobs.reuse.candidates import Candidate
from batchmill.jobs.reuse.scratch import Texts
from batchmill.jobs.state.counts import Provenance
from batchmill.worker.runner.job_handle import JobHandle
from batchmill.worker.runner.leased_shard import Copy, LeasedShard
from batchmill.worker.serving.interface import ModelServer

MAX_REMEMBERED_BYTES = 2 << 30  # on disk, for one job
_FAILED = -1


def take_candidates(leased: LeasedShard, now: Provenance, server: ModelServer) -> None:
    """Make copies of the pending lines whose earlier answers hold for the model as it is now."""
    found, leased.candidates = leased.candidates, None
    if found is None:
        return

    def holds(line: Line, candidate: Candidate) -> bool:
        dates = candidate.origin.date, leased.job.date
        if not candidate.origin.fits(now):
            return False
        try:
            return dates[0] == dates[1] or not server.tells_dates_apart(
                parse_request(line.url, line.body), *dates
            )
        except Exception:  # whatever is wrong with the line, running it will say so
            return False

    for _ in range(len(leased.pending)):
        line = leased.pending.popleft()
        if it := next(filter(partial(holds, line), found.by_line.get(line.number, ())), None):
            read = partial(found.texts.text, it.key)
            leased.copies.append(Copy(line, read, it.origin.provenance, it.wants_json, True))
        else:
            leased.pending.append(line)


def record_copies(shards: Collection[LeasedShard], max_unstored_bytes: int) -> None:
    """Record copies while memory allows, since one answer may have thousands."""
    room = max_unstored_bytes - sum(leased.unstored_bytes for leased in shards)
    for leased in shards:
        while leased.copies and leased.is_open and room >= 0:
            copy = leased.copies.popleft()
            if text := copy.read():
                leased.record_copy(copy, text)
                room -= len(text)
            else:
                leased.pending.append(copy.line)


class SharedKey(NamedTuple):
    """What a job's identical requests have in common."""

    handle: JobHandle
    digest: bytes  # with the model's index


class _Remembered(Texts):
    """One job's records. Each is tagged with its provenance's index, or with _FAILED."""

    def __init__(self) -> None:
        super().__init__()
        self.provenances: list[Provenance] = []


class Duplicates:
    """Has one of a job's identical requests run, and gives the others copies of its answer."""

    def __init__(self) -> None:
        self._waiting: dict[SharedKey, list[tuple[LeasedShard, Line]]] = {}
        self._remembered = WeakKeyDictionary[JobHandle, _Remembered]()

    def key_of(self, leased: LeasedShard, line: Line, request: Request) -> SharedKey | None:
        """None if the line is to run by itself."""
        handle = leased.handle
        if not handle.repeats or request.uses_job_seed:
            return None
        digest = request_digest(line.url, orjson.loads(line.body))
        if digest not in handle.repeats:
            return None
        if handle not in self._remembered:
            self._remembered[handle] = _Remembered()
        key = SharedKey(handle, b"%b%d" % (digest, leased.model_index))
        return None if self._remembered[handle].tag(key.digest) == _FAILED else key

    def follow(self, key: SharedKey, leased: LeasedShard, line: Line, wants_json: bool) -> bool:
        """Returns False if the line has to run. `share`, `fail` or `release` must then follow."""
        remembered = self._remembered[key.handle]
        if key in self._waiting:
            self._waiting[key].append((leased, line))
            leased.duplicates += 1
        elif (index := remembered.tag(key.digest)) is not None:
            read = partial(remembered.text, key.digest)
            leased.copies.append(Copy(line, read, remembered.provenances[index], wants_json, False))
        else:
            self._waiting[key] = []
            return False
        return True

    def share(self, key: SharedKey, text: bytes, provenance: Provenance, wants_json: bool) -> None:
        remembered = self._remembered[key.handle]
        if provenance not in remembered.provenances:
            remembered.provenances.append(provenance)
        if remembered.size < MAX_REMEMBERED_BYTES:
            remembered.put(key.digest, remembered.provenances.index(provenance), text)
        for leased, line in self._end(key):
            leased.copies.append(Copy(line, lambda: text, provenance, wants_json, False))

    def fail(self, key: SharedKey) -> None:
        """A failure may be the machine's, so each identical line gets a run of its own."""
        self._remembered[key.handle].put(key.digest, _FAILED, b"")
        self.release(key)

    def release(self, key: SharedKey) -> None:
        """Make the waiting lines pending again, since the running one will not be answered."""
        for leased, line in reversed(self._end(key)):
            leased.pending.appendleft(line)

    def _end(self, key: SharedKey) -> list[tuple[LeasedShard, Line]]:
        for leased, _ in self._waiting[key]:
            leased.duplicates -= 1
        return self._waiting.pop(key)
