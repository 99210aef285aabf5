"""One item of an input, checked: a line that will run, or the reason why it will not."""

import re
import zlib
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypedDict

import orjson

from batchmill.jobs.requests.defaults import Defaults
from batchmill.jobs.requests.errors import UNSUPPORTED, InvalidRequest, printable, shown, suggestion
from batchmill.jobs.requests.fields import whole
from batchmill.jobs.requests.schema import CHAT_URL, COMPLETIONS_URL, ENDPOINTS, parse_request

_ADDRESS = ("custom_id", "method", "url")
_ENVELOPE = frozenset({*_ADDRESS, "body", "metadata"})
_URL = re.compile(r"(?:https?://[^/]+)?/?(?:v1/)?((?:chat/)?completions)/?")

# Spans of a prompt, each a quarter longer than the last, out to some 180 kB.
_SPANS = list(pairwise(accumulate((round(32 * 1.25**i) for i in range(32)), initial=0)))


class Source(TypedDict):
    file: str
    row: int


class GoodLine(NamedTuple):
    line: int
    source: Source | None
    custom_id: str
    url: str
    model: str
    body: bytes  # one line of JSON, for `parse_request`
    sort_key: bytes  # lines whose prompts start alike have keys that start alike


class BadLine(NamedTuple):
    line: int
    source: Source | None
    custom_id: str | None
    code: str
    message: str
    param: str | None

    @classmethod
    def because(
        cls, error: InvalidRequest, line: int, source: Source | None, custom_id: str | None = None
    ) -> "BadLine":
        param = error.param and printable(error.param)
        return cls(line, source, custom_id, error.code, printable(error.message), param)


class LineChecker:
    """Checks items under a job's `--model` and `--set`."""

    def __init__(self, model: str | None, defaults: Mapping[str, Any]) -> None:
        self._model = model
        self._defaults = Defaults(defaults)

    def check(self, item: Any, line: int, source: Source | None) -> GoodLine | BadLine:
        custom_id = None
        try:
            if not isinstance(item, dict):
                raise InvalidRequest(f"A request should be a JSON object, not {shown(item)}.")
            custom_id = as_custom_id(item.get("custom_id"), line)
            url, body = _unwrap(item)
            body = self._defaults.fill(url, body)
            if self._model is not None:
                body["model"] = self._model
            model = parse_request(url, body).model
            if model is None:
                raise InvalidRequest("No model is named: set 'model', or pass --model.", "model")
            # A copy, as orjson's buffer keeps room for several times its text, and these pile up.
            text = bytes(memoryview(orjson.dumps(body)))
            return GoodLine(line, source, custom_id, url, model, text, _key(body))
        except InvalidRequest as error:
            return BadLine.because(error, line, source, custom_id)
        except orjson.JSONEncodeError as error:
            refused = InvalidRequest(f"The body cannot be stored as JSON: {error}.")
            return BadLine.because(refused, line, source, custom_id)


def as_custom_id(given: Any, line: int) -> str:
    if given is None:
        return f"line-{line}"
    if isinstance(given, str) and given:
        return given
    if type(number := whole(given)) is int:
        return str(number)
    reason = f"'custom_id' should be text that is not empty, or an integer, not {shown(given)}."
    raise InvalidRequest(reason, "custom_id")


def _unwrap(item: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The endpoint and the body, from OpenAI's envelope or from a bare body."""
    body = item.get("body")
    if body is None:
        body = {key: value for key, value in item.items() if key not in _ADDRESS}
    elif not isinstance(body, dict):
        raise InvalidRequest(f"'body' should be an object, not {shown(body)}.", "body")
    elif not _ENVELOPE.issuperset(item):
        _refuse_strays(item)

    method = item.get("method")
    if method is not None and not (isinstance(method, str) and method.upper() == "POST"):
        raise InvalidRequest(f"'method' should be 'POST', not {shown(method)}.", "method")
    url = item.get("url")
    url = _endpoint_for(body) if url is None else _endpoint_at(url)
    if url == CHAT_URL and body.get("messages") is None and body.get("prompt") is not None:
        raise InvalidRequest(f"{url} takes 'messages'; for 'prompt' use {COMPLETIONS_URL}.", "url")
    if url != CHAT_URL and body.get("prompt") is None and body.get("messages") is not None:
        raise InvalidRequest(f"{url} takes 'prompt'; for 'messages' use {CHAT_URL}.", "url")
    return url, body


def _refuse_strays(item: dict[str, Any]) -> None:
    for key, value in item.items():
        if key not in _ENVELOPE and value is not None:
            hint = suggestion(key, _ENVELOPE) or " Move it into 'body', or remove it."
            raise InvalidRequest(f"{shown(key)} is not a field of a batch line.{hint}", key[:64])


def _endpoint_at(url: Any) -> str:
    if not isinstance(url, str):
        raise InvalidRequest(f"'url' should be a string, not {shown(url)}.", "url")
    if url in ENDPOINTS:
        return url
    if match := _URL.fullmatch(url.strip()):
        return f"/v1/{match[1]}"
    reason = f"The 'url' {shown(url)} is not supported; use {CHAT_URL} or {COMPLETIONS_URL}."
    raise InvalidRequest(reason, "url", UNSUPPORTED)


def _endpoint_for(body: dict[str, Any]) -> str:
    if body.get("messages") is not None:
        return CHAT_URL
    if body.get("prompt") is not None:
        return COMPLETIONS_URL
    for key in sorted(body.keys() - {"messages", "prompt", "body"})[:64]:
        if hint := suggestion(key, ("messages", "prompt", "body")):
            raise InvalidRequest(f"{shown(key)} is not a known field.{hint}", key[:64])
    raise InvalidRequest(
        "A request needs 'messages' or 'prompt'. To run the rows of a table, pass --template.",
        "messages",
    )


def _key(body: dict[str, Any]) -> bytes:
    """Two bytes of hash for each whole span of the prompt. The ragged end is left out, so lines
    that differ only there tie, and stay in their input order."""
    text = memoryview(orjson.dumps([body.get("tools"), body.get("messages"), body.get("prompt")]))
    key = bytearray()
    for start, end in _SPANS:
        if end > len(text):
            break
        key += (zlib.crc32(text[start:end]) & 0xFFFF).to_bytes(2)
    return bytes(key)
