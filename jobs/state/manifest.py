"""manifest.json: a job's status while it runs, and its last word when it has ended."""

import datetime
import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from batchmill.jobs.errors import Damaged
from batchmill.jobs.options import is_name
from batchmill.jobs.state.counts import Counts, Provenance, distinct_warnings
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Job, JobState, job_key
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


class Timing(BaseModel):
    """Moments are Unix times."""

    created_at: float
    started_at: float | None  # when a worker first took a shard
    cancelling_at: float | None
    finalizing_at: float | None
    finished_at: float | None
    expires_at: float | None
    load_seconds: float  # spent waiting for models to load, summed over workers


class FileFacts(BaseModel):
    sha256: str
    bytes: int
    lines: int


class Digest:
    """The facts of a file that is being written or read."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._bytes = self._lines = 0

    def add(self, line: bytes) -> None:
        self._hash.update(line)
        self._bytes += len(line)
        self._lines += 1

    def facts(self) -> FileFacts:
        return FileFacts(sha256=self._hash.hexdigest(), bytes=self._bytes, lines=self._lines)


class HaltedModel(BaseModel):
    model: str
    code: str
    message: str
    # These are as the job asked for them, and tell the variants of one model apart.
    revision: str | None = None
    quantize: str | None = None
    dtype: str | None = None


class Manifest(Document):
    id: str
    status: Status
    waiting_reason: str | None
    warnings: list[str] = Field(default_factory=list)
    request_counts: RequestCounts
    error_counts: dict[str, int]
    finish_reasons: dict[str, int]
    truncated_json: int  # answers that were to be JSON, and that max_tokens cut short
    halted_models: list[HaltedModel]
    usage: Usage
    timing: Timing
    files: dict[str, FileFacts]
    provenance: list[Provenance]
    models: list[str]
    endpoints: list[str]
    queue: str
    seed: int
    date: datetime.date
    metadata: dict[str, str]
    origin: dict[str, str]

    @model_validator(mode="after")
    def _warn_of_fallbacks(self) -> Self:
        """This runs on reading too, since an earlier release's manifest has no `warnings`."""
        recorded = [
            f"{it.model}: {why}" for it in self.provenance for why in it.explain_fallbacks()
        ]
        self.warnings = distinct_warnings(self.warnings + recorded)
        return self

    @property
    def is_finished(self) -> bool:
        return self.timing.finished_at is not None

    @classmethod
    def decode(cls, data: bytes) -> Self:
        manifest = super().decode(data)
        if manifest.is_finished and not manifest.files.keys() >= {OUTPUT, ERRORS}:
            raise ValueError("it does not describe both files")
        return manifest

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def final_manifest(store: Store, job_id: str) -> Manifest | None:
    """A damaged one is rebuilt from the result files, if they are whole."""
    try:
        return Manifest.read(store, job_key(job_id, MANIFEST)) if is_name(job_id) else None
    except Damaged:
        from batchmill.jobs.state.rebuild import repair_manifest  # which builds on this module

        return repair_manifest(store, job_id)


def progress_of(store: Store, progress_reader: ProgressReader) -> Manifest:
    return current_manifest(progress_reader.snapshot(), progress_reader.job.read_state(store))


def current_manifest(snapshot: JobProgress, state: JobState) -> Manifest:
    """The manifest of a job that has no final one yet, counting checkpointed lines."""
    if state.ending:
        return describe(snapshot.job, state, state.ending.tally, waiting_reason=state.damage)
    return describe(
        snapshot.job,
        state,
        snapshot.tally,
        waiting_reason=snapshot.waiting_reason(),
        warnings=snapshot.warnings(),
    )


def describe(
    job: Job,
    state: JobState,
    tally: Counts,
    *,
    waiting_reason: str | None = None,
    warnings: Sequence[str] = (),
    files: dict[str, FileFacts] | None = None,
) -> Manifest:
    status: Status = "finalizing" if state.ending else "in_progress"
    if files and state.ending:
        status = state.ending.status
    elif state.cancelled_at is not None:
        status = "cancelling"
    return Manifest(
        id=job.id,
        status=status,
        waiting_reason=waiting_reason,
        warnings=[*warnings, *_repairs(job, state)],
        request_counts=RequestCounts(
            total=job.total, completed=tally.completed, failed=tally.failed
        ),
        error_counts=dict(sorted(tally.error_counts.items())),
        finish_reasons=dict(sorted(tally.finish_reasons.items())),
        truncated_json=tally.truncated_json,
        halted_models=[
            HaltedModel(
                model=model.name,
                code=problem.code,
                message=problem.message,
                **model.model_dump(include={"revision", "quantize", "dtype"}),
            )
            for index, model in enumerate(job.models)
            if (problem := state.halted.get(index))
        ],
        usage=Usage(
            prompt_tokens=tally.prompt_tokens,
            completion_tokens=tally.completion_tokens,
            total_tokens=tally.prompt_tokens + tally.completion_tokens,
            cached_tokens=tally.cached_tokens,
        ),
        timing=Timing(
            created_at=job.created_at,
            started_at=state.started_at,
            cancelling_at=state.cancelled_at,
            finalizing_at=state.ending.decided_at if state.ending else None,
            finished_at=time.time() if files else None,
            expires_at=job.expires_at,
            load_seconds=round(tally.load_seconds, 3),
        ),
        files=files or {},
        provenance=sorted(
            tally.provenance.values(), key=lambda it: (it.model, it.system_fingerprint)
        ),
        models=[model.name for model in job.models],
        endpoints=job.endpoints,
        queue=job.options.queue,
        seed=job.options.seed,
        date=job.date,
        metadata=job.options.metadata,
        origin=job.origin,
    )


def _repairs(job: Job, state: JobState) -> Iterator[str]:
    if job.is_stand_in:
        yield "Its job.json was damaged, so its options and models are not known."
    if state.is_rebuilt:
        yield "Its state.json was damaged and has been rebuilt. If it was cancelled, cancel again."
