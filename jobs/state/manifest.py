"""manifest.json: a job's status while it runs, and its final report when it has ended."""

import datetime
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from batchmill.jobs.cell_counts import absent_columns_warnings, empty_cells_advice
from batchmill.jobs.errors import Damaged
from batchmill.jobs.options import MODEL_SETTINGS, UNLESS_NONE, Priority, is_name
from batchmill.jobs.state import catalog
from batchmill.jobs.state.counts import Counts, Provenance, distinct_warnings
from batchmill.jobs.state.heartbeat import LivingWorkers
from batchmill.jobs.state.job import ERRORS, MANIFEST, OUTPUT, Job, JobState, job_key
from batchmill.jobs.state.progress import JobProgress, ProgressReader
from batchmill.jobs.state.result_files import FileFacts, KeepAlive, recount
from batchmill.jobs.state.time_left import seconds_left
from batchmill.jobs.state.transitions import Status, read_state, status_of
from batchmill.jobs.state.waiting_reason import why_waiting
from batchmill.jobs.store import Store
from batchmill.jobs.store.versioned import Document


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # among the completion tokens
    # These are among the tokens above, and belong to answers that were not computed again.
    copied_prompt_tokens: int = 0
    copied_completion_tokens: int = 0


class Timing(BaseModel):
    """Each `_at` field is a Unix time."""

    created_at: float
    started_at: float | None  # when a worker first took a shard
    cancelling_at: float | None
    finalizing_at: float | None
    finished_at: float | None
    expires_at: float | None
    load_seconds: float  # spent waiting for models to load, summed over workers


class HaltedModel(BaseModel):
    model: str
    code: str
    message: str
    # These are as the job asked for them, and tell the variants of one model apart.
    base: Annotated[str | None, UNLESS_NONE] = None
    revision: str | None = None
    quantize: str | None = None
    dtype: str | None = None
    kv_dtype: Annotated[str | None, UNLESS_NONE] = None


class Manifest(Document):
    id: str
    status: Status
    waiting_reason: str | None
    seconds_left: float | None = None
    warnings: list[str] = Field(default_factory=list)
    request_counts: RequestCounts
    reused: int = 0  # the completed lines whose answers come from an earlier job
    deduplicated: int = 0  # and those whose answers come from an identical line
    error_counts: dict[str, int]
    finish_reasons: dict[str, int]
    truncated_json: int  # answers that were to be JSON, and that max_tokens cut short
    incomplete_reasoning: int = 0  # answers that ran out of tokens while thinking
    # The empty cells that the templates read, by column.
    empty_cells: dict[str, int] = Field(default_factory=dict, exclude_if=lambda cells: not cells)
    halted_models: list[HaltedModel]
    usage: TokenUsage
    timing: Timing
    files: dict[str, FileFacts]
    provenance: list[Provenance]
    models: list[str]
    endpoints: list[str]
    queue: str
    priority: Priority = "normal"
    seed: int
    date: datetime.date
    metadata: dict[str, str]
    origin: dict[str, str]

    @model_validator(mode="after")
    def _warn_of_fallbacks(self) -> Self:
        """This runs on reading too, since an earlier release's manifest has no `warnings`."""
        recorded = [
            f"{entry.model}: {why}"
            for entry in self.provenance
            for why in entry.explain_fallbacks()
        ]
        self.warnings = distinct_warnings(self.warnings + recorded)
        return self

    @property
    def advice(self) -> list[str]:
        """What to change, if answers that count as results are of no use."""
        advice = empty_cells_advice(self.empty_cells)
        if self.incomplete_reasoning:
            advice.append(
                f"{self.incomplete_reasoning:,} answers ran out of tokens while thinking and have "
                "no content; raise max_tokens, or set thinking_token_budget well below it."
            )
        if self.truncated_json:
            advice.append(
                f"{self.truncated_json:,} JSON answers were cut short by max_tokens and will not "
                "parse; raise max_tokens. If they run on with invented keys, give each object "
                '"additionalProperties": false, or set disable_additional_properties in '
                "structured_outputs."
            )
        return advice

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
    """None until the job has ended. A damaged manifest is rebuilt from the result files."""
    try:
        return Manifest.read(store, job_key(job_id, MANIFEST)) if is_name(job_id) else None
    except Damaged:
        return _repair(store, job_id)


def current_manifest(
    progress: JobProgress, state: JobState, workers: LivingWorkers | None = None
) -> Manifest:
    """The manifest of a job that has no final one yet, counting checkpointed lines.

    Without `workers` the job is taken to need no fleet, as that of `run` does not.
    """
    reason, warnings = why_waiting(progress, state, workers), progress.warnings()
    if state.ending:
        return describe(progress.job, state, state.ending.tally, waiting_reason=reason)
    job = progress.job
    manifest = describe(job, state, progress.counts, waiting_reason=reason, warnings=warnings)
    manifest.seconds_left = None if reason else seconds_left(progress, state)
    return manifest


def read_current_manifest(store: Store, reader: ProgressReader) -> Manifest:
    return current_manifest(reader.snapshot(), read_state(store, reader.job))


def manifest_from_files(
    store: Store, job: Job, state: JobState, keep_alive: KeepAlive = iter
) -> Manifest:
    """Raises Damaged unless the result files hold exactly the lines that the outcome counts."""
    assert state.ending is not None, "the job has not ended"
    expected = state.ending.tally
    counts, files = recount(store, job, expected, keep_alive)
    if (counts.completed, counts.error_counts) != (expected.completed, expected.error_counts):
        raise Damaged(f"the result files of the job {job.id!r} have been altered.")
    manifest = describe(job, state, expected, files=files)
    manifest.timing.finished_at = state.ending.decided_at
    return manifest


def describe(
    job: Job,
    state: JobState,
    counts: Counts,
    *,
    waiting_reason: str | None = None,
    warnings: Sequence[str] = (),
    files: dict[str, FileFacts] | None = None,
) -> Manifest:
    return Manifest(
        id=job.id,
        status=status_of(state, has_files=bool(files)),
        waiting_reason=waiting_reason,
        warnings=[
            *warnings,
            *_repair_warnings(job, state),
            *absent_columns_warnings(job.cells.absent),
        ],
        request_counts=RequestCounts(
            total=job.total, completed=counts.completed, failed=counts.failed
        ),
        reused=counts.reused,
        deduplicated=counts.deduplicated,
        error_counts=dict(sorted(counts.error_counts.items())),
        finish_reasons=dict(sorted(counts.finish_reasons.items())),
        truncated_json=counts.truncated_json,
        incomplete_reasoning=counts.incomplete_reasoning,
        empty_cells=dict(job.cells.empty),
        halted_models=[
            HaltedModel(
                model=model.name,
                code=problem.code,
                message=problem.message,
                **model.model_dump(include={"revision", *MODEL_SETTINGS}),
            )
            for index, model in enumerate(job.models)
            if (problem := state.halted.get(index))
        ],
        usage=TokenUsage(
            prompt_tokens=counts.prompt_tokens,
            completion_tokens=counts.completion_tokens,
            total_tokens=counts.prompt_tokens + counts.completion_tokens,
            cached_tokens=counts.cached_tokens,
            reasoning_tokens=counts.reasoning_tokens,
            copied_prompt_tokens=counts.copied_prompt_tokens,
            copied_completion_tokens=counts.copied_completion_tokens,
        ),
        timing=Timing(
            created_at=job.created_at,
            started_at=state.started_at,
            cancelling_at=state.cancelled_at,
            finalizing_at=state.ending.decided_at if state.ending else None,
            finished_at=time.time() if files else None,
            expires_at=job.expires_at,
            load_seconds=round(counts.load_seconds, 3),
        ),
        files=files or {},
        provenance=sorted(
            counts.provenance.values(), key=lambda entry: (entry.model, entry.system_fingerprint)
        ),
        models=[model.name for model in job.models],
        endpoints=job.endpoints,
        queue=job.options.queue,
        priority=job.priority,
        seed=job.options.seed,
        date=job.date,
        metadata=job.options.metadata,
        origin=job.origin,
    )


def _repair(store: Store, job_id: str) -> Manifest | None:
    """Replace a damaged manifest. If the job has not ended, the object is a stray and goes."""
    key = job_key(job_id, MANIFEST)
    job = catalog.find(store, job_id)
    if job is None:
        return None
    state = read_state(store, job)
    if state.ending is None:
        store.delete(key)
        return None

    def rebuild() -> Manifest:
        try:
            return manifest_from_files(store, job, state)
        except Damaged as damage:
            raise Damaged(f"{store.address}/{key} is damaged, and {damage}") from None

    return Manifest.read(store, key, rebuild)


def _repair_warnings(job: Job, state: JobState) -> Iterator[str]:
    if job.is_stand_in:
        yield "Its job.json was damaged, so its options and models are not known."
    if state.is_rebuilt:
        yield "Its state.json was damaged and has been rebuilt. If it was cancelled, cancel again."
