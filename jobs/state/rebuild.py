"""Rebuilds a job's damaged state or manifest from its leases and its result files."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import LOAD_FAILURES, answer_outline, parse_head
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.job import (
    ERRORS,
    MANIFEST,
    OUTPUT,
    Ending,
    FinalStatus,
    Job,
    JobState,
    job_key,
)
from batchmill.jobs.state.lease import read_lease
from batchmill.jobs.state.manifest import Digest, FileFacts, Manifest, describe
from batchmill.jobs.state.shard_files import MissingPiece
from batchmill.jobs.store import Store

Keeping = Callable[[Iterable[Any]], Iterable[Any]]  # passes items on, and renews a claim meanwhile


def rebuild_state(store: Store, job: Job) -> JobState:
    """A cancellation is lost, and a halted model is tried again."""
    state, tally = JobState(is_rebuilt=True, halted=dict(job.barred)), Counts()
    leases = store.map(lambda shard: read_lease(store, job, shard)[0], range(len(job.shards)))
    for shard, lease in zip(job.shards, leases, strict=True):
        if lease:
            state.started_at = job.created_at
            tally.add(lease.tally)
            for origin in lease.tally.provenance.values():
                state.pins.setdefault(shard.model, origin.revision)
    if store.get(job.key(MANIFEST)):
        tally.add(job.settled)
        with suppress(Damaged):
            tally, _ = recount(store, job, tally)
        status = _status_of(tally)
        state.ending = Ending(
            status=status, decided_at=time.time(), tally=tally, unfinished={}, unrun={}
        )
    return state


def repair_manifest(store: Store, job_id: str) -> Manifest | None:
    """Replace a damaged manifest. None if the job has not ended, so that it was not ours."""
    key = job_key(job_id, MANIFEST)
    job = catalog.find(store, job_id)
    if job is None:
        return None
    state = job.read_state(store)
    if state.ending is None:
        store.delete(key)
        return None

    def rebuild() -> Manifest:
        try:
            return manifest_from_files(store, job, state)
        except Damaged as damage:
            raise Damaged(f"{store.address}/{key} is damaged, and {damage}") from None

    return Manifest.read(store, key, rebuild)


def manifest_from_files(
    store: Store, job: Job, state: JobState, keeping: Keeping = iter
) -> Manifest:
    """Raises Damaged unless the result files hold the very lines that the job's ending counts."""
    assert state.ending is not None, "the job has not ended"
    expected = state.ending.tally
    tally, files = recount(store, job, expected, keeping)
    if (tally.completed, tally.error_counts) != (expected.completed, expected.error_counts):
        raise Damaged(f"the result files of the job {job.id!r} have been altered.")
    manifest = describe(job, state, expected, files=files)
    manifest.timing.finished_at = state.ending.decided_at
    return manifest


def recount(
    store: Store, job: Job, before: Counts, keeping: Keeping = iter
) -> tuple[Counts, dict[str, FileFacts]]:
    """The tally and the facts of the result files. Raises Damaged unless they have every line."""
    tally, files = Counts(load_seconds=before.load_seconds), {}
    # A retry keeps the ids of the records that it inherits.
    own_id = "batch_req_" + ("" if "retry_of" in job.origin or job.is_stand_in else job.token)
    for name in (OUTPUT, ERRORS):
        address, digest = f"{store.address}/{job.key(name)}", Digest()
        stream = store.open(job.key(name))
        if stream is None:
            raise MissingPiece(f"{address} has been deleted.")
        with stream:
            try:
                for text in keeping(stream):
                    digest.add(text)
                    if not _count(tally, text, before).startswith(own_id):
                        raise ValueError("the record is another job's")
            except (ValueError, KeyError):
                raise Damaged(f"{address} is damaged.") from None
        files[name] = digest.facts()
    if tally.lines != job.total:
        raise Damaged(f"the result files of the job {job.id!r} lack some lines.")
    tally.truncated_json = min(before.truncated_json, tally.finish_reasons.get("length", 0))
    return tally, files


def _count(tally: Counts, text: bytes, before: Counts) -> str:
    """Returns the record's id."""
    head = parse_head(text)
    if head["error"]:
        tally.count_failure(head["error"]["code"])
    else:
        body = answer_outline(text)
        fingerprint = body["system_fingerprint"]
        known = tally.provenance.get(fingerprint) or before.provenance.get(fingerprint)
        tally.count_result(body, known or _unknown_origin(body), False)
    return head["id"]


def _unknown_origin(body: dict[str, Any]) -> Provenance:
    """Only leases hold the facts behind a fingerprint."""
    return Provenance(
        system_fingerprint=body["system_fingerprint"],
        model=body.get("model", "unknown"),
        revision="unknown",
        dtype="unknown",
        quantization=None,
        device="unknown",
        isa=None,
        backend="unknown",
        fallbacks=[],
        tensor_parallel=1,
        versions={},
        warnings=["The provenance of some results was lost with a damaged lease."],
    )


def _status_of(tally: Counts) -> FinalStatus:
    if "batch_cancelled" in tally.error_counts:
        return "cancelled"
    if "batch_expired" in tally.error_counts:
        return "expired"
    is_unloadable = not tally.completed and not LOAD_FAILURES.isdisjoint(tally.error_counts)
    return "failed" if is_unloadable else "completed"
