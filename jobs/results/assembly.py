"""Writes the results of a job that is over: the two JSONL files, and then the manifest.

Any process may do so, and again after a crash: the files follow from the job's fixed outcome alone,
and are never overwritten.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from batchmill.jobs import logs
from batchmill.jobs.errors import Damaged, JobNotFound, StoreError, StoreUnavailable, UnknownFormat
from batchmill.jobs.records import Recorded
from batchmill.jobs.results.merge import OrderedRecords
from batchmill.jobs.state import transitions
from batchmill.jobs.state.counts import Counts
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Ending, Job
from batchmill.jobs.state.manifest import Manifest, describe, final_manifest, manifest_from_files
from batchmill.jobs.state.progress import JobProgress
from batchmill.jobs.state.result_files import FileDigest, FileFacts, KeepAlive, recount
from batchmill.jobs.store import Store, Upload
from batchmill.jobs.store.claim import TimedClaim

_FAILURE_BYTES = 1 << 10
_MANY_TOKENS = 10_000_000  # fewer make no file that is too large for S3's smallest parts


class _Abandoned(Exception):
    """This process was told to stop, or another has finished the job."""


def assemble(
    store: Store, progress: JobProgress, seconds: float, give_up: Callable[[], bool], force: bool
) -> Manifest | None:
    """Returns None if the job is not over, or if another process has the claim."""
    job, claim = progress.job, TimedClaim(seconds)
    state, is_takeover = transitions.claim_assembly(store, progress, claim, force)
    if state.ending is None or state.assembler != claim.holder:
        return None

    def keep_alive(items: Iterable[object]) -> Iterator[object]:
        # An assembler that has been replaced carries on, or two might oust each other for ever.
        renewed_at = time.time()
        for item in items:
            if give_up():
                raise _Abandoned
            if time.time() > renewed_at + seconds / 3:
                transitions.extend_assembly(store, job, claim, claim.deadline())
                renewed_at = time.time()
            yield item

    def release() -> None:
        with suppress(JobNotFound, StoreError):
            transitions.extend_assembly(store, job, claim, 0)

    try:
        manifest = None
        if is_takeover:  # the files may be whole already, and the checkpoints gone
            with suppress(Damaged):
                manifest = manifest_from_files(store, job, state, keep_alive)
        manifest = manifest or _write(store, progress, state.ending, keep_alive)
        return manifest if store.create(job.key(MANIFEST), manifest.encode()) else None
    except (_Abandoned, JobNotFound):
        release()
    except UnknownFormat as error:
        if not final_manifest(store, job.id):  # else another process has ended and retired it
            transitions.record_damage(store, job, str(error))
            raise
    except StoreError:
        release()
        raise
    return None


def _write(store: Store, progress: JobProgress, ending: Ending, keep_alive: KeepAlive) -> Manifest:
    """Write the two files, and describe them."""
    job, counts = progress.job, ending.tally
    records = OrderedRecords(store, progress, ending)
    files = _write_files(store, job, keep_alive(records), _expected_bytes(store, job, counts))
    written = files[OUTPUT].lines, files[ERRORS].lines
    if records.damage or records.has_losses or written != (counts.completed, counts.failed):
        try:  # count the files, as more checkpoints may have been lost since
            counts, found = recount(store, job, counts, keep_alive)
        except Damaged:
            found = {}
        if found != files:
            raise _to_write_again(store, job, OUTPUT)
        transitions.correct_counts(store, job, counts)
    for damage in records.damage:
        logs.warning("records_lost", damage, job=job.id)
    state = transitions.read_state(store, job)
    return describe(job, state, counts, warnings=records.damage[:3], files=files)


def _expected_bytes(store: Store, job: Job, counts: Counts) -> int:
    """An upper bound on either file's size, from which S3's part size is chosen."""
    size = job.total * _FAILURE_BYTES
    if counts.prompt_tokens + counts.completion_tokens > _MANY_TOKENS:
        size += sum(entry.size for entry in store.entries(job.work_key("records/")))
    return size


def _write_files(
    store: Store, job: Job, records: Iterable[Recorded], size: int
) -> dict[str, FileFacts]:
    digests = FileDigest(), FileDigest()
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
        transitions.read_state(store, job)  # write nothing for a job that was deleted meanwhile
        store.both(
            lambda: _publish(store, job, OUTPUT, output, files[OUTPUT]),
            lambda: _publish(store, job, ERRORS, errors, files[ERRORS]),
        )
    return files


def _publish(store: Store, job: Job, name: str, upload: Upload, facts: FileFacts) -> None:
    if upload.commit():
        return
    if stream := store.open(job.key(name)):
        with stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() == facts.sha256:  # type: ignore[call-overload]
                return
        transitions.read_state(store, job)
        if final_manifest(store, job.id):
            raise _Abandoned
        store.delete(job.key(name))  # left by a deleted job that had this id
    raise _to_write_again(store, job, name)


def _to_write_again(store: Store, job: Job, name: str) -> StoreUnavailable:
    return StoreUnavailable(f"{store.address}/{job.key(name)} has to be written again.")
