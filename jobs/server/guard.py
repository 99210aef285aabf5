"""Decides who may ask, bounds what they send, and tells browsers what they may do with replies."""

import base64
import hmac
import ipaddress
import uuid
from urllib.parse import urlsplit

import anyio
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchmill.jobs.server.errors import ApiError, is_api, respond, too_large
from batchmill.jobs.server.templates import STYLE_HASH

_OPEN_PATHS = ("/health", "/healthz")
_JSON_BYTES = 256 << 10
_FORM_BYTES = 64 << 10  # all of an upload but its file
_STALL_SECONDS = 120
_LOCKED_DOWN = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'"
REPORT_POLICY = (
    f"{_LOCKED_DOWN}; style-src 'unsafe-inline'; img-src 'self' data:; form-action 'none'"
)
_HEADERS = {
    "content-security-policy": (
        f"{_LOCKED_DOWN}; style-src '{STYLE_HASH}'; img-src data:; form-action 'self'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    """This judges by the spelling alone, since DNS may later resolve a name differently."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, max_file_bytes: int) -> None:
        self._app = app
        self._key = api_key and api_key.encode()
        self._max_file_bytes = max_file_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                headers["x-request-id"] = f"req_{uuid.uuid4().hex}"
            await send(message)

        try:
            if scope["path"] not in _OPEN_PATHS:
                self._refuse_other_sites(request)
                self._check_key(request)
            await self._app(scope, self._bounded(request, receive), send_with_headers)
        except Exception as error:
            if has_started:
                raise  # the connection is cut, so nobody takes half a download for the whole
            await respond(request, error)(scope, receive, send_with_headers)
        return None

    def _refuse_other_sites(self, request: Request) -> None:
        headers = request.headers
        host = headers.get("host", "localhost").lower()
        if not self._key and not is_loopback(_split(f"//{host}")[0]):
            # Another site's name can be made to resolve to this machine.
            message = "Without BATCHMILL_API_KEY, this server answers only to a loopback address."
            raise ApiError(403, message, "host_not_allowed")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        if is_link and not is_api(request):
            is_foreign = False  # the other site sees nothing of a page that it links to
        if is_foreign or ("origin" in headers and _split(headers["origin"])[1] != host):
            raise ApiError(403, "Other web sites may not use this server.", "origin_not_allowed")

    def _check_key(self, request: Request) -> None:
        if not self._key:
            return
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        given = b""
        if scheme.lower() == "bearer":
            given = credentials.strip().encode("latin-1")
        elif scheme.lower() == "basic" and not is_api(request):  # browsers send it unasked
            given = _password(credentials)
        if hmac.compare_digest(given, self._key):
            return
        if is_api(request):
            challenge, advice = "Bearer", "send it as 'Authorization: Bearer KEY'"
        else:
            challenge = 'Basic realm="Batchmill: the password is the API key", charset="UTF-8"'
            advice = "sign in with any user name, and the key as the password"
        message = f"The API key is missing or wrong: {advice}."
        raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": challenge})

    def _bounded(self, request: Request, receive: Receive) -> Receive:
        if (request.method, request.scope["path"]) == ("POST", "/v1/files"):
            room = self._max_file_bytes + _FORM_BYTES
            refusal = too_large("The file", self._max_file_bytes)
        else:
            room, refusal = _JSON_BYTES, too_large("The body", _JSON_BYTES)
        if int(request.headers.get("content-length", 0)) > room:
            raise refusal
        has_more = True

        async def receive_within_bounds() -> Message:
            nonlocal room, has_more
            try:
                with anyio.fail_after(_STALL_SECONDS if has_more else None):
                    message = await receive()
            except TimeoutError:
                reason = f"Nothing of the body has come for {_STALL_SECONDS} seconds."
                raise ApiError(408, reason, headers={"Connection": "close"}) from None
            has_more = message.get("more_body", False)
            room -= len(message.get("body", b""))
            if room < 0:
                raise refusal
            return message

        return receive_within_bounds


def _split(url: str) -> tuple[str, str]:
    """The host's name, and that with its port."""
    try:
        parts = urlsplit(url.lower())
    except ValueError:
        return "", ""
    return parts.hostname or "", parts.netloc


def _password(credentials: str) -> bytes:
    try:
        user, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return password or user
