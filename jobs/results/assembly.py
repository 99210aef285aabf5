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

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, JobNotFound, StoreError, StoreUnavailable, UnknownFormat
from batchmill.jobs.records import LOAD_FAILURES, Recorded
from batchmill.jobs.results.merge import OrderedRecords
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Ending, FinalStatus, Job, JobState
from batchmill.jobs.state.manifest import Digest, FileFacts, Manifest, describe, final_manifest
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.state.rebuild import Keeping, manifest_from_files, recount
from batchmill.jobs.store import Store, Upload
from batchmill.jobs.store.versioned import is_pending, new_token

_FAILURE_BYTES = 1 << 10
_MANY_TOKENS = 10_000_000  # fewer make no file that is too large for S3's smallest parts

T = TypeVar("T")


class _Abandoned(Exception):
    """We were told to stop, or someone else has finished."""


def assemble(
    store: Store,
    snapshot: JobProgress,
    lease_seconds: float,
    *,
    give_up: Callable[[], bool] = lambda: False,
    force: bool = False,
) -> Manifest | None:
    """End the job if it is over. None if it is not, or if another process does it.

    `force` is for a caller who knows that all other processes are dead.
    """
    job = snapshot.job
    claim = _Claim(store, job, lease_seconds)
    state = claim.take(snapshot, force)
    if state.ending is None or state.assembler != claim.token:
        return None
    keeping = partial(claim.keeping, give_up=give_up)
    try:
        manifest = None
        if claim.is_takeover:  # the files may be whole already, and the checkpoints gone
            with suppress(Damaged):
                manifest = manifest_from_files(store, job, state, keeping)
        manifest = manifest or _write(store, snapshot, state.ending, keeping)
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


def _decide(snapshot: JobProgress, state: JobState) -> Ending:
    job = snapshot.job
    tally = snapshot.tally.model_copy(deep=True)
    unrun = {}
    for shard, lease in snapshot.unfinished.items():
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
        unfinished=snapshot.checkpoints(),
        unrun=unrun,
    )


def _write(store: Store, snapshot: JobProgress, ending: Ending, keeping: Keeping) -> Manifest:
    """Write the two files, and describe them."""
    job, tally = snapshot.job, ending.tally
    records = OrderedRecords(store, snapshot, ending)
    files = _write_files(store, job, keeping(records), _expected_bytes(store, job, tally))
    counts = files[OUTPUT].lines, files[ERRORS].lines
    if records.damage or records.has_losses or counts != (tally.completed, tally.failed):
        try:  # the checkpoints would not do: more may have been lost since
            tally, found = recount(store, job, tally, keeping)
        except Damaged:
            found = {}
        if found != files:
            raise _to_write_again(store, job, OUTPUT)
        job.update_state(store, partial(_note_tally, tally))
    for damage in records.damage:
        logs.warning("records_lost", damage, job=job.id)
    return describe(job, job.read_state(store), tally, warnings=records.damage[:3], files=files)


def _expected_bytes(store: Store, job: Job, tally: Counts) -> int:
    """Enough for either file. Only a very large job needs to know, as S3 limits its parts."""
    size = job.total * _FAILURE_BYTES
    if tally.prompt_tokens + tally.completion_tokens > _MANY_TOKENS:
        size += sum(entry.size for entry in store.entries(job.work_key("records/")))
    return size


def _note_tally(tally: Counts, state: JobState) -> None:
    if state.ending:
        state.ending.tally = tally


def _note_damage(damage: str, state: JobState) -> None:
    state.damage = damage


class _Claim:
    def __init__(self, store: Store, job: Job, seconds: float) -> None:
        self.token = new_token()
        self.is_takeover = False  # whether another process has fixed the outcome
        self._store = store
        self._job = job
        self._seconds = seconds

    def take(self, snapshot: JobProgress, force: bool) -> JobState:
        def change(state: JobState) -> None:
            if state.ending and final_manifest(self._store, self._job.id):
                return
            is_claimed = is_pending(state.assembler_until, self._seconds)
            if (snapshot.is_over(state) and not is_claimed) or (
                force and not snapshot.runnable(state)
            ):
                self.is_takeover = state.ending is not None
                state.ending = state.ending or _decide(snapshot, state)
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


def _write_files(
    store: Store, job: Job, records: Iterable[Recorded], size: int
) -> dict[str, FileFacts]:
    digests = Digest(), Digest()
    with (
        store.upload(job.key(OUTPUT), size) as output,
        store.upload(job.key(ERRORS), size) as errors,
    ):
        uploads = output, errors
        last = 0
        for number, failed, text in records:
            if number <= last:
                raise Damaged(f"The job {job.id!r} is damaged: line {number} is doubled.")
            last = number
            uploads[failed].write(text)
            digests[failed].add(text)
        files = {OUTPUT: digests[0].facts(), ERRORS: digests[1].facts()}
        if sum(facts.lines for facts in files.values()) != job.total:
            raise Damaged(f"The job {job.id!r} is damaged: some records are missing.")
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
