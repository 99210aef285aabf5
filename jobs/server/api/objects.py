"""OpenAI's objects, and how a job or a file looks as one."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.files import results
from batchmill.jobs.files.file import File
from batchmill.jobs.options import Metadata, Priority, SamplingSource
from batchmill.jobs.state.manifest import Manifest, RequestCounts
from batchmill.jobs.state.transitions import Status

WINDOW = r"^((2[4-9]|[3-9][0-9]|[1-9][0-9]{2})h|[1-9][0-9]{0,2}d)$"  # a day at least


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error},
    "5XX": {"model": Error},
}


class Expiry(BaseModel, extra="forbid"):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=30 * 86_400)


class NewBatch(BaseModel, extra="forbid"):
    input_file_id: str = Field(max_length=256)
    endpoint: Literal[*ENDPOINTS]  # type: ignore[valid-type]
    completion_window: str = Field(examples=["24h"], json_schema_extra={"pattern": WINDOW})
    metadata: Metadata | None = Field(None, max_length=16)
    output_expires_after: Expiry | None = None
    sampling_defaults: SamplingSource | None = None  # not one of OpenAI's fields
    reuse: str | None = Field(None, min_length=1, max_length=128)  # nor is this: a batch's id
    priority: Priority = "normal"  # nor is this


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"
    status_details: None = None

    @classmethod
    def of(cls, file: File) -> Self:
        return cls(
            id=file.id,
            bytes=file.bytes,
            created_at=file.position.created_ms // 1000,
            expires_at=_whole(file.expires_at),
            filename=file.filename,
            purpose=file.purpose,
        )


class FileDeleted(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: Literal[True] = True


class BatchError(BaseModel):
    code: str
    message: str
    param: str = "body.model"
    line: None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class InputDetails(BaseModel):
    cached_tokens: int


class OutputDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Batch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    errors: BatchErrors | None
    input_file_id: str
    completion_window: str
    status: Literal["validating", Status]  # OpenAI's schema has it, but no job ever does
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    in_progress_at: int
    expires_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: Usage
    metadata: dict[str, str] | None
    # These are not among OpenAI's fields.
    priority: Priority
    waiting_reason: str | None
    seconds_left: float | None

    @classmethod
    def of(cls, job: Manifest) -> Self:
        timing, usage, origin = job.timing, job.usage, job.origin
        ended_at = {job.status: _whole(timing.finished_at)}
        errors = [BatchError(code=model.code, message=model.message) for model in job.halted_models]
        is_finalized = job.status in ("finalizing", "completed")
        return cls(
            id=job.id,
            endpoint=origin.get("endpoint") or next(iter(job.endpoints or ENDPOINTS)),
            model=job.models[0] if len(job.models) == 1 else None,
            errors=BatchErrors(data=errors) if job.status == "failed" else None,
            input_file_id=origin.get("input_file_id", ""),
            completion_window=origin.get("completion_window") or _window(job),
            status=job.status,
            output_file_id=results.id_of(job, "output"),
            error_file_id=results.id_of(job, "errors"),
            created_at=int(timing.created_at),
            in_progress_at=int(timing.created_at),
            expires_at=_whole(timing.expires_at),
            finalizing_at=_whole(timing.finalizing_at) if is_finalized else None,
            completed_at=ended_at.get("completed"),
            failed_at=ended_at.get("failed"),
            expired_at=ended_at.get("expired"),
            cancelling_at=_whole(timing.cancelling_at),
            cancelled_at=ended_at.get("cancelled"),
            request_counts=job.request_counts,
            usage=Usage(
                input_tokens=usage.prompt_tokens,
                input_tokens_details=InputDetails(cached_tokens=usage.cached_tokens),
                output_tokens=usage.completion_tokens,
                output_tokens_details=OutputDetails(reasoning_tokens=usage.reasoning_tokens),
                total_tokens=usage.total_tokens,
            ),
            metadata=job.metadata or None,
            priority=job.priority,
            waiting_reason=job.waiting_reason,
            seconds_left=job.seconds_left,
        )


Item = TypeVar("Item", Batch, FileObject)


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: Iterator[Item], limit: int) -> Self:
        data = list(islice(items, limit))
        return cls(
            data=data,
            first_id=data[0].id if data else None,
            last_id=data[-1].id if data else None,
            has_more=next(items, None) is not None,
        )


def _whole(moment: float | None) -> int | None:
    return None if moment is None else int(moment)


def _window(job: Manifest) -> str:
    """The completion window of a job that was not made through the API."""
    if job.timing.expires_at is None:
        return "none"
    return f"{round((job.timing.expires_at - job.timing.created_at) / 3600, 2):g}h"
