"""OpenAI's Files API."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from batchmill.jobs import files
from batchmill.jobs.files.file import File
from batchmill.jobs.server.api.objects import ERROR_RESPONSES, FileDeleted, FileObject, Page
from batchmill.jobs.server.api.uploads import FORM_SCHEMA, receive_file
from batchmill.jobs.server.errors import ApiError
from batchmill.jobs.server.service import Served
from batchmill.jobs.server.streaming import Download, blocks_of
from batchmill.jobs.store import Store

router = APIRouter(responses=ERROR_RESPONSES, tags=["Files"])
_FORM = {"required": True, "content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}


@router.post("/v1/files", openapi_extra={"requestBody": _FORM})
async def upload_file(request: Request, service: Served) -> FileObject:
    return FileObject.of(await receive_file(request, service.client.store, service.max_file_bytes))


@router.get("/v1/files")
def list_files(
    service: Served,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> Page[FileObject]:
    store = service.client.store
    cursor = files.position_of(store, after)
    if after and cursor is None:
        raise no_such_file(after, "after")
    found = files.listing(store, purpose or None, cursor, oldest=order == "asc")
    return Page[FileObject].of(map(FileObject.of, found), limit)


@router.get("/v1/files/{file_id}")
def retrieve_file(file_id: str, service: Served) -> FileObject:
    return FileObject.of(load(service.client.store, file_id))


@router.get(
    "/v1/files/{file_id}/content",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_file(file_id: str, service: Served) -> Response:
    file = load(service.client.store, file_id)
    if content := file.open(service.client.store):
        return Download(blocks_of(content), file.filename, file.bytes)
    raise no_such_file(file_id)


@router.delete("/v1/files/{file_id}")
def delete_file(file_id: str, service: Served) -> FileDeleted:
    files.delete(service.client.store, load(service.client.store, file_id))
    return FileDeleted(id=file_id)


def load(store: Store, file_id: str, param: str = "file_id") -> File:
    if file := files.find(store, file_id):
        return file
    raise no_such_file(file_id, param)


def no_such_file(file_id: str, param: str = "file_id") -> ApiError:
    return ApiError(404, f"There is no file {file_id[:200]!r}.", "not_found", param)
