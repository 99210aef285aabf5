"""Refusals: in OpenAI's error shape for programs, and as a page for people."""

import json

from fastapi.exceptions import RequestValidationError
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from batchmill.jobs import errors, logs
from batchmill.jobs.server.templates import REFRESH_SECONDS, render

_MESSAGE_LENGTH = 1000  # it may quote the caller


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(status, _fit(message), headers)
        self.code = code
        self.param = param and _fit(param)


def too_large(what: str, limit: int) -> ApiError:
    message = f"{what} is larger than this server's limit of {limit:,} bytes."
    return ApiError(413, message, "request_too_large", headers={"Connection": "close"})


def is_api(request: Request) -> bool:
    return str(request.scope["path"]).split("/")[1:2] == ["v1"]


def respond(request: Request, cause: Exception) -> Response:
    error = _as_api_error(request, cause)
    status, headers = error.status_code, dict(error.headers or {})
    if not is_api(request) and "text/html" in request.headers.get("accept", ""):
        page = render("error.html", status=status, message=error.detail)
        if status == 503:
            headers["Refresh"] = str(REFRESH_SECONDS)  # a page on a wall comes back by itself
        return Response(page, status, headers, "text/html")
    if status == 409:
        headers["x-should-retry"] = "false"  # OpenAI's clients take it for a passing conflict
    body = {
        "message": error.detail,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": error.param,
        "code": error.code,
    }
    return Response(json.dumps({"error": body}), status, headers, "application/json")


def _as_api_error(request: Request, cause: Exception) -> ApiError:
    match cause:
        case ApiError():
            return cause
        case HTTPException(status_code=404 | 405):
            return _unknown_url(request, cause)
        case HTTPException():
            return ApiError(cause.status_code, f"{cause.detail}.")
        case RequestValidationError():
            return _invalid(cause)
        case FormParserError():
            return ApiError(400, f"The multipart form is malformed: {cause}.")
        case ClientDisconnect():
            return ApiError(400, "The caller hung up.")
        case errors.JobNotFound():
            return ApiError(404, str(cause), "not_found")
        case errors.JobConflict():
            message = "This Idempotency-Key was used for a different request."
            return ApiError(409, message, "idempotency_key_reused")
        case errors.InputRefused():
            return ApiError(400, str(cause), "invalid_file", "input_file_id")
        case errors.UnknownFormat():
            logs.warning("request_failed", str(cause))
            message = str(cause).replace(f"{request.app.state.service.client.store.address}/", "")
            code = "newer_format" if isinstance(cause, errors.NewerFormat) else "damaged_object"
            return ApiError(500, message, code, headers={"x-should-retry": "false"})
        case errors.BatchmillError():
            # Its text names buckets, folders and hosts, which are not the caller's business.
            logs.warning("request_failed", str(cause))
            if isinstance(cause, errors.StoreUnavailable | errors.QueueUnavailable):
                what = "store" if isinstance(cause, errors.StoreError) else "queue"
                message = f"The server cannot reach its {what}. Try again later."
                return ApiError(503, message, f"{what}_unavailable", None, {"Retry-After": "2"})
            message = "The server cannot use its store. Its log says why."
            return ApiError(500, message, "store_error")
    logs.fault("server_fault", "A request failed.")
    return ApiError(500, "The server failed. Its log says where.")


def _unknown_url(request: Request, cause: HTTPException) -> ApiError:
    message = (
        f"There is no {request.method} {request.scope['path'][:200]} here. "
        "The API is at /v1/files and /v1/batches."
    )
    headers = dict(cause.headers or {})
    pattern = getattr(request.scope.get("route"), "path", None)
    if methods := request.app.openapi()["paths"].get(pattern):  # the router names only the first
        headers["Allow"] = ", ".join(methods).upper()
    return ApiError(cause.status_code, message, "unknown_url", headers=headers)


def _invalid(cause: RequestValidationError) -> ApiError:
    complaint = cause.errors()[0]
    path = [str(part) for part in complaint["loc"][1:] if part != "[key]"]
    if complaint["type"] == "json_invalid" or not path:
        return ApiError(400, "The body must be a JSON object, sent as application/json.")
    param = ".".join(path)
    if complaint["type"] == "missing":
        message = f"The parameter '{param}' is missing."
        return ApiError(400, message, "missing_required_parameter", param)
    if complaint["type"] == "extra_forbidden":
        return ApiError(400, f"There is no parameter '{param}'.", "unknown_parameter", param)
    reason = complaint["msg"].removeprefix("Value error, ")
    return ApiError(400, f"Invalid '{param}': {reason}.", "invalid_value", param)


def _fit(text: str) -> str:
    return text[:_MESSAGE_LENGTH].encode(errors="replace").decode()
