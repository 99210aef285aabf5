"""Ends a job: fixes its outcome, writes the two JSONL files, and then the manifest.

Anyone may do it, and again after a crash. The files follow from the outcome alone and are never
overwritten, so the claim on the work only saves effort: nothing rests on it.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import orjson

from batchmill.jobs.documents import new_token
from batchmill.jobs.errors import JobNotFound, StoreError, StoreUnavailable, UnknownFormat
from batchmill.jobs.job import ERRORS, MANIFEST, OUTPUT, Ending, FinalStatus, Job, JobState
from batchmill.jobs.ledger import Survey
from batchmill.jobs.manifest import FileFacts, Manifest, describe, final_manifest
from batchmill.jobs.ordering import OrderedRecords
from batchmill.jobs.records import LOAD_FAILURES, Recorded
from batchmill.jobs.store import Store, Upload
from batchmill.jobs.tally import Tally

T = TypeVar("T")


class _Abandoned(Exception):
    """We were told to stop, or someone else has finished."""


def assemble(
    store: Store,
    survey: Survey,
    lease_seconds: float,
    *,
    give_up: Callable[[], bool] = lambda: False,
    force: bool = False,
) -> Manifest | None:
    """End the job if it is over. None if it is not, or if another process does it.

    `force` is for a caller who knows that all other processes are dead.
    """
    job = survey.job
    claim = _Claim(store, job, lease_seconds)
    state = claim.take(survey, force)
    if state.ending is None or state.assembler != claim.token:
        return None
    try:
        records = OrderedRecords(store, survey, state.ending)
        files = _write_files(store, job, claim.keeping(records, give_up))
        tally = state.ending.tally
        if records.lost:
            tally = _recount(store, job, claim.keeping(_published(store, job), give_up), tally)
        manifest = describe(job, job.read_state(store), tally, files=files)
        return manifest if store.create(job.key(MANIFEST), manifest.encode()) else None
    except (_Abandoned, JobNotFound):
        claim.release()
    except UnknownFormat as error:
        if not final_manifest(store, job.id):  # else a rival has finished, and dropped the pieces
            job.update_state(store, partial(_note_damage, str(error)))
            raise
    except StoreError:
        claim.release()
        raise
    return None


def _decide(survey: Survey, state: JobState) -> Ending:
    job = survey.job
    tally = survey.tally.model_copy(deep=True)
    unrun = {}
    for shard, lease in survey.unfinished.items():
        model, lines = job.shards[shard]
        problem = unrun[model] = job.why_not_run(state, model)
        assert problem is not None, "the job is not over"
        tally.count_failure(problem.code, lines - (lease.tally.lines if lease else 0))
    unloadable = [it for it in state.halted.values() if it.code in LOAD_FAILURES]
    status: FinalStatus = "completed"
    if state.cancelled_at is not None:
        status = "cancelled"
    elif "batch_expired" in tally.error_counts:
        status = "expired"
    elif unloadable and len(unloadable) == len(job.models) and not tally.completed:
        status = "failed"
    return Ending(
        status=status,
        decided_at=time.time(),
        tally=tally,
        unfinished=survey.checkpoints(),
        unrun=unrun,
    )


def _published(store: Store, job: Job) -> Iterator[bytes]:
    """The files' lines. The checkpoints would not do: more may have been deleted since."""
    for name in (OUTPUT, ERRORS):
        if not (stream := store.open(job.key(name))):
            raise _to_write_again(store, job, name)
        with stream:
            yield from stream


def _recount(store: Store, job: Job, lines: Iterable[bytes], before: Tally) -> Tally:
    """The ending's tally, corrected for records that were lost."""
    tally = Tally(load_seconds=before.load_seconds)
    for record in map(orjson.loads, lines):
        if record["error"]:
            tally.count_failure(record["error"]["code"])
        else:
            body = record["response"]["body"]
            tally.count_result(body, before.provenance[body["system_fingerprint"]], False)
    tally.truncated_json = min(before.truncated_json, tally.finish_reasons.get("length", 0))
    job.update_state(store, lambda state: setattr(state.ending, "tally", tally))  # for `retry`
    return tally


def _note_damage(damage: str, state: JobState) -> None:
    state.damage = damage


class _Claim:
    def __init__(self, store: Store, job: Job, seconds: float) -> None:
        self.token = new_token()
        self._store = store
        self._job = job
        self._seconds = seconds

    def take(self, survey: Survey, force: bool) -> JobState:
        def change(state: JobState) -> None:
            if state.ending and final_manifest(self._store, self._job.id):
                return
            is_unclaimed = survey.is_over(state) and time.time() >= state.assembler_until
            if is_unclaimed or (force and not survey.runnable(state)):
                state.ending = state.ending or _decide(survey, state)
                state.assembler, state.assembler_until = self.token, time.time() + self._seconds

        return self._job.update_state(self._store, change)

    def keeping(self, records: Iterable[T], give_up: Callable[[], bool]) -> Iterator[T]:
        """Pass records through, renewing the claim as time goes by."""
        renew_at = time.time() + self._seconds / 3
        for record in records:
            if give_up():
                raise _Abandoned
            if time.time() > renew_at:
                self._extend(time.time() + self._seconds)
                renew_at = time.time() + self._seconds / 3
            yield record

    def release(self) -> None:
        with suppress(JobNotFound, StoreError):
            self._extend(0)

    def _extend(self, until: float) -> None:
        def change(state: JobState) -> None:
            if state.assembler == self.token:
                state.assembler_until = until

        # Whoever is replaced carries on: else rivals might oust each other for ever.
        self._job.update_state(self._store, change)


class Digest:
    """The facts of a file that is being written."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._bytes = self._lines = 0

    def add(self, line: bytes) -> None:
        self._hash.update(line)
        self._bytes += len(line)
        self._lines += 1

    def facts(self) -> FileFacts:
        return FileFacts(sha256=self._hash.hexdigest(), bytes=self._bytes, lines=self._lines)


def _write_files(store: Store, job: Job, records: Iterable[Recorded]) -> dict[str, FileFacts]:
    digests = Digest(), Digest()
    with store.upload(job.key(OUTPUT)) as output, store.upload(job.key(ERRORS)) as errors:
        uploads = output, errors
        last = 0
        for number, failed, text in records:
            if number <= last:
                raise UnknownFormat(f"The job {job.id!r} is damaged: line {number} is doubled.")
            last = number
            uploads[failed].write(text)
            digests[failed].add(text)
        files = {OUTPUT: digests[0].facts(), ERRORS: digests[1].facts()}
        if sum(facts.lines for facts in files.values()) != job.total:
            raise UnknownFormat(f"The job {job.id!r} is damaged: some records are missing.")
        job.read_state(store)  # write nothing for a job that was deleted meanwhile
        store.both(
            lambda: _publish(store, job, OUTPUT, output, files[OUTPUT]),
            lambda: _publish(store, job, ERRORS, errors, files[ERRORS]),
        )
    return files


def _publish(store: Store, job: Job, name: str, upload: Upload, facts: FileFacts) -> None:
    if upload.commit():
        return
    existing = hashlib.sha256()
    if stream := store.open(job.key(name)):
        with stream:
            while block := stream.read(1 << 20):
                existing.update(block)
        if existing.hexdigest() == facts.sha256:
            return
        job.read_state(store)
        if final_manifest(store, job.id):
            raise _Abandoned
        store.delete(job.key(name))  # left by a deleted job that had this id
    raise _to_write_again(store, job, name)


def _to_write_again(store: Store, job: Job, name: str) -> StoreUnavailable:
    return StoreUnavailable(f"{store.address}/{job.key(name)} has to be written again.")
