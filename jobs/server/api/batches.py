"""OpenAI's Batches API. A batch is a job, whichever way it came in."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Annotated

import anyio
from fastapi import APIRouter, Header, Query, Request
from starlette.requests import ClientDisconnect

from batchmill.jobs.errors import Damaged
from batchmill.jobs.files import results
from batchmill.jobs.files.file import File
from batchmill.jobs.inputs import InputError, InputFile
from batchmill.jobs.inputs.decoding import utf8_chunks
from batchmill.jobs.options import JobOptions
from batchmill.jobs.server.api.files import load, no_such_file
from batchmill.jobs.server.api.objects import ERROR_RESPONSES, WINDOW, Batch, NewBatch, Page
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.service import Served, Service
from batchmill.jobs.state.job import RESULTS_LIFETIME, Job
from batchmill.jobs.streams import as_file
from batchmill.jobs.submit.submission import submit

MAX_LINES = 20_000_000

router = APIRouter(responses=ERROR_RESPONSES, tags=["Batches"])


@router.post("/v1/batches")
async def create_batch(
    order: NewBatch,
    request: Request,
    service: Served,
    idempotency_key: Annotated[str, Header()] = "",
) -> Batch:
    def go_on() -> None:
        # A client that has timed out will ask again, and must not end up with two jobs.
        if anyio.from_thread.run(request.is_disconnected):
            raise ClientDisconnect

    return await anyio.to_thread.run_sync(
        _create, service, order, idempotency_key, go_on, limiter=service.intakes
    )


@router.get("/v1/batches")
def list_batches(
    service: Served, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Page[Batch]:
    return Page[Batch].of(map(Batch.of, service.client.jobs(after or None)), limit)


@router.get("/v1/batches/{batch_id}")
def retrieve_batch(batch_id: str, service: Served) -> Batch:
    return Batch.of(service.client.status(batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: str, service: Served) -> Batch:
    with suppress(Damaged):  # a damaged job can be cancelled all the same
        status = service.client.status(batch_id).status
        if status in ("completed", "failed", "expired"):
            message = f"The batch has ended as '{status}', and cannot be cancelled."
            raise ApiError(409, message, "batch_ended")
    return Batch.of(service.client.cancel(batch_id))


def _create(service: Service, order: NewBatch, key: str, go_on: Callable[[], None]) -> Batch:
    client, admission = service.client, service.admission
    window = _seconds(order.completion_window)
    file = load(client.store, order.input_file_id, "input_file_id")
    if file.purpose != "batch":
        message = "This file holds a batch's results. Upload requests with the purpose 'batch'."
        raise ApiError(400, message, "invalid_file", "input_file_id")
    labels = order.model_dump(include={"input_file_id", "endpoint", "completion_window"})
    origin = {"via": "api", "filename": file.filename, **labels}
    if order.output_expires_after:
        origin[RESULTS_LIFETIME] = str(order.output_expires_after.seconds)
    input = InputFile(file.filename, lambda: as_file(_text(service, file, go_on)), is_decoded=True)
    options = JobOptions(
        queue=admission.queue_for(input),
        sampling_defaults=order.sampling_defaults or admission.sampling_defaults,
        embed=order.endpoint == "/v1/embeddings",
        reuse=order.reuse,
        priority=order.priority,
        expires_in=window,
        metadata=order.metadata or {},
        aliases={name: alias.choice for name, alias in admission.aliases.items()},
    )

    def admit(job: Job) -> None:
        go_on()
        admission.restrict(job)
        job.expires_at = job.created_at + window  # as at OpenAI, the window counts from creation
        results.schedule_expiry(client.store, job)

    job_id = f"batch_{hashlib.sha256(key.encode()).hexdigest()[:24]}" if key else None
    job = submit(client, [input], job_id, options, origin, max_lines=MAX_LINES, admit=admit)
    return Batch.of(client.status(job.id))


def _seconds(window: str) -> int:
    if not re.fullmatch(WINDOW, window):
        message = "'completion_window' should be '24h', or longer, such as '72h' or '30d'."
        raise ApiError(400, message, "invalid_value", "completion_window")
    return int(window[:-1]) * (86_400 if window.endswith("d") else 3600)


def _text(service: Service, file: File, go_on: Callable[[], None]) -> Iterator[bytes]:
    """A file's text, within limits that compression does not get around."""
    content = file.open(service.client.store)
    if content is None:
        raise no_such_file(file.id, "input_file_id")
    size = 0
    with closing(content):
        for chunk in utf8_chunks(content):
            size += len(chunk)
            if size > service.max_file_bytes:
                raise InputError(f"it unpacks to more than {service.max_file_bytes:,} bytes.")
            go_on()
            yield chunk
