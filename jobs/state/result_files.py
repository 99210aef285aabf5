"""Describes and recounts a job's two result files, output.jsonl and errors.jsonl."""

from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from pydantic import BaseModel

from batchmill.jobs.errors import Damaged
from batchmill.jobs.records import parse_head
from batchmill.jobs.state.counts import Counts, Provenance
from batchmill.jobs.state.job import ERRORS, OUTPUT, Job, job_key
from batchmill.jobs.state.shard_files import MissingObject
from batchmill.jobs.store import Store
from batchmill.jobs.store.checksums import Checksum

KeepAlive = Callable[[Iterable[Any]], Iterable[Any]]  # passes items on, and renews a claim


class FileFacts(BaseModel):
    sha256: str
    bytes: int
    lines: int


class FileDigest(Checksum):
    """Gathers a file's facts, line by line."""

    lines = 0

    def add(self, line: bytes) -> None:
        self.update(line)
        self.lines += 1

    def facts(self) -> FileFacts:
        return FileFacts(sha256=self.hash.hexdigest(), bytes=self.length, lines=self.lines)


def open_result(store: Store, job_id: str, name: str, start: int = 0) -> BinaryIO:
    if stream := store.open(job_key(job_id, name), start):
        return stream
    raise MissingObject(f"{store.address}/{job_key(job_id, name)} has been deleted.")


def recount(
    store: Store, job: Job, before: Counts, keep_alive: KeepAlive = iter
) -> tuple[Counts, dict[str, FileFacts]]:
    """Count the records in the result files. Raises Damaged unless they have every line."""
    counts, files = Counts(load_seconds=before.load_seconds), {}
    # A retry keeps the ids of the records that it inherits.
    own_id = "batch_req_" + ("" if job.is_retry or job.is_stand_in else job.token)
    for name in (OUTPUT, ERRORS):
        digest = FileDigest()
        with open_result(store, job.id, name) as stream:
            try:
                for text in keep_alive(stream):
                    digest.add(text)
                    if not _count(counts, text, before).startswith(own_id):
                        raise ValueError("the record is another job's")
            except (ValueError, KeyError):
                raise Damaged(f"{store.address}/{job.key(name)} is damaged.") from None
        files[name] = digest.facts()
    if counts.lines != job.total:
        raise Damaged(f"the result files of the job {job.id!r} lack some lines.")
    if counts.completed == before.completed:  # a record does not say whether it is a copy
        counts.add_copies(before)
    counts.truncated_json = min(before.truncated_json, counts.finish_reasons.get("length", 0))
    return counts, files


def _count(counts: Counts, text: bytes, before: Counts) -> str:
    """Count one record, and return its id."""
    head = parse_head(text)
    if head["error"]:
        counts.count_failure(head["error"]["code"])
    else:
        from batchmill.jobs.endpoints import outline_answer  # it would slow `status` down

        endpoint, body = outline_answer(text)
        fingerprint = body["system_fingerprint"]
        known = counts.provenance.get(fingerprint) or before.provenance.get(fingerprint)
        counts.count_result(endpoint.count(body), known or _unknown_provenance(body), False)
    return head["id"]


def _unknown_provenance(body: dict[str, Any]) -> Provenance:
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
