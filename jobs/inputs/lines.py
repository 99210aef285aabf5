"""One item of an input, checked: a line that will run, or the reason why it will not."""

import re
import zlib
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn, Self

import orjson

from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.endpoints.base import Request
from batchmill.jobs.endpoints.embeddings import EmbeddingRequest
from batchmill.jobs.endpoints.identity import request_digest
from batchmill.jobs.endpoints.responses import ResponsesRequest
from batchmill.jobs.endpoints.scores import PairsRequest
from batchmill.jobs.inputs.defaults import Defaults
from batchmill.jobs.inputs.first_release import is_beyond_first_release
from batchmill.jobs.records import Problem
from batchmill.jobs.requests.errors import UNSUPPORTED, InvalidRequest, printable, shown, suggestion
from batchmill.jobs.requests.fields import as_integer

_ADDRESS = ("custom_id", "method", "url")
_ENVELOPE = frozenset({*_ADDRESS, "body", "metadata"})
_URL_START = re.compile(r"\A(?:https?://[^/]+)?/?(?:v1/)?")
_USE_TEMPLATE = "To run the rows of a table, pass --template."
_AS_A_CHAT = "written as a chat: a system prompt is the first of the 'messages'."
# By the field that holds a line's request.
_OTHER_SERVICES = {
    "modelInput": (
        "Amazon Bedrock",
        f"Rename 'recordId' to 'custom_id', and 'modelInput' to 'body', {_AS_A_CHAT}",
    ),
    "params": ("Anthropic", f"Rename 'params' to 'body', {_AS_A_CHAT}"),
}

# Spans of a prompt, each a quarter longer than the last, out to some 180 kB.
_SPANS = list(pairwise(accumulate((round(32 * 1.25**i) for i in range(32)), initial=0)))

RowSource = dict[str, Any]  # a record's `source`: its `file` and its `row`


class GoodLine(NamedTuple):
    line: int
    source: RowSource | None
    custom_id: str
    url: str
    model: str
    body: bytes  # one line of JSON, for `parse_request`
    sort_key: bytes  # lines whose prompts start alike have keys that start alike
    needs_second_format: bool = False
    shared_digest: bytes = b""  # lines that have the same one get the same answer from a model


class BadLine(NamedTuple):
    """A `Problem` and its line, in the shape that `validate --json` prints."""

    line: int
    source: RowSource | None
    custom_id: str | None
    code: str
    message: str
    param: str | None

    @classmethod
    def of(
        cls, problem: Problem, line: int, source: RowSource | None, custom_id: str | None
    ) -> Self:
        code, message, param = problem
        return cls(line, source, custom_id, code, printable(message), param and printable(param))

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self.message, self.param)


class LineChecker:
    """Checks items under a job's `--model` and `--set`."""

    def __init__(
        self, model: str | None, defaults: Mapping[str, Any], embeds: bool = False
    ) -> None:
        self._embeds = embeds
        self._defaults_embed = EmbeddingRequest.is_implied_by({**defaults, "input": ""})
        self._model = model
        self._defaults = Defaults(defaults)

    def check(self, item: Any, line: int, source: RowSource | None) -> GoodLine | BadLine:
        custom_id = None
        try:
            if not isinstance(item, dict):
                raise InvalidRequest(f"A request should be a JSON object, not {shown(item)}.")
            custom_id = as_custom_id(item.get("custom_id"), line)
            embeds = self._embeds or (self._defaults_embed and isinstance(_input_of(item), str))
            url, body = _unwrap(_as_embedding(item) if embeds else item)
            body = self._defaults.fill(url, body)
            if self._model is not None:
                body["model"] = self._model
            request = parse_request(url, body)
            if (model := request.model) is None:
                raise InvalidRequest("No model is named: set 'model', or pass --model.", "model")
            # Bodies pile up until their shard is written, so a copy frees orjson's spare room.
            text = bytes(memoryview(orjson.dumps(body)))
            sort_key = _sort_key(ENDPOINTS[url].sort_value(body))
            is_later = is_beyond_first_release(url, body)
            shared = b"" if request.uses_job_seed else request_digest(url, body)
            return GoodLine(line, source, custom_id, url, model, text, sort_key, is_later, shared)
        except InvalidRequest as error:
            problem = error.problem
        except orjson.JSONEncodeError as error:
            problem = InvalidRequest(f"The body cannot be stored as JSON: {error}.").problem
        return BadLine.of(problem, line, source, custom_id)


def as_custom_id(given: Any, line: int) -> str:
    if given is None:
        return f"line-{line}"
    if isinstance(given, str) and given:
        return given
    if type(number := as_integer(given)) is int:
        return str(number)
    reason = f"'custom_id' should be text that is not empty, or an integer, not {shown(given)}."
    raise InvalidRequest(reason, "custom_id")


def _as_embedding(item: dict[str, Any]) -> dict[str, Any]:
    """The line, sent to /v1/embeddings unless it names an endpoint."""
    if item.get("url") is not None:
        return item
    if _input_of(item) is None:
        raise InvalidRequest(f"A request to embed needs 'input'. {_USE_TEMPLATE}", "input")
    return item | {"url": EmbeddingRequest.url}


def _input_of(item: dict[str, Any]) -> Any:
    return (item["body"] if isinstance(item.get("body"), dict) else item).get("input")


def _unwrap(item: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The endpoint and the body, from OpenAI's envelope or from a bare body."""
    body = item.get("body")
    if body is None:
        _refuse_other_services(item)
        body = {key: value for key, value in item.items() if key not in _ADDRESS}
    elif not isinstance(body, dict):
        raise InvalidRequest(f"'body' should be an object, not {shown(body)}.", "body")
    elif not _ENVELOPE.issuperset(item):
        for key, value in item.items():
            if key not in _ENVELOPE and value is not None:
                hint = suggestion(key, _ENVELOPE) or " Move it into 'body', or remove it."
                reason = f"{shown(key)} is not a field of a batch line.{hint}"
                raise InvalidRequest(reason, key[:64])

    method = item.get("method")
    if method is not None and not (isinstance(method, str) and method.upper() == "POST"):
        raise InvalidRequest(f"'method' should be 'POST', not {shown(method)}.", "method")
    given_url, implied = item.get("url"), _schema_with_input(body)
    if given_url is None:
        if implied is ResponsesRequest and item.get("body") is None:
            _refuse_tables_row(body)
        return (implied or _refuse_no_input(body)).url, body
    url = _canonical_url(given_url)
    field = ENDPOINTS[url].schema.input_field
    if implied and implied.url != url and body.get(field) is None:
        reason = f"{url} takes '{field}'; for '{implied.input_field}' use {implied.url}."
        raise InvalidRequest(reason, "url")
    return url, body


def _refuse_other_services(item: dict[str, Any]) -> None:
    for key, (service, advice) in _OTHER_SERVICES.items():
        if isinstance(item.get(key), dict):
            reason = f"This line is in the batch format of {service}, not OpenAI's. {advice}"
            raise InvalidRequest(reason, key)


def _refuse_tables_row(body: dict[str, Any]) -> None:
    """Many data sets have a column called `input`."""
    known = (schema.known() for schema in _prompted_schemas())
    for key in sorted(body.keys() - {"previous_response_id", "conversation"}.union(*known)):
        if body[key] is not None:
            hint = suggestion(key, ResponsesRequest.known())
            reason = f"{shown(key)} is not a field of {ResponsesRequest.url}.{hint} {_USE_TEMPLATE}"
            raise InvalidRequest(reason, key[:64])


def _canonical_url(url: Any) -> str:
    if not isinstance(url, str):
        raise InvalidRequest(f"'url' should be a string, not {shown(url)}.", "url")
    if url in ENDPOINTS:
        return url
    path = "/v1/" + _URL_START.sub("", url.strip()).removesuffix("/")
    if path in ENDPOINTS:
        return path
    reason = f"The 'url' {shown(url)} is not supported; use {' or '.join(ENDPOINTS)}."
    raise InvalidRequest(reason, "url", UNSUPPORTED)


def _schema_with_input(body: dict[str, Any]) -> type[Request] | None:
    for endpoint in ENDPOINTS.values():
        if endpoint.schema.is_implied_by(body):
            return endpoint.schema
    return None


def _prompted_schemas() -> list[type[Request]]:
    """The fields of the others, such as `query` and `instruction`, are common in tables."""
    return [each.schema for each in ENDPOINTS.values() if not issubclass(each.schema, PairsRequest)]


def _refuse_no_input(body: dict[str, Any]) -> NoReturn:
    fields = list(dict.fromkeys(schema.input_field for schema in _prompted_schemas()))
    for key in sorted(body.keys() - {*fields, "body"})[:64]:
        if hint := suggestion(key, (*fields, "body")):
            raise InvalidRequest(f"{shown(key)} is not a known field.{hint}", key[:64])
    needed = " or ".join(map(repr, fields))
    reason = f"A request needs {needed}. {_USE_TEMPLATE}"
    raise InvalidRequest(reason, fields[0])


def _sort_key(prompt: Any) -> bytes:
    """Two bytes of hash for each whole span of the prompt. The ragged end is left out, so lines
    that differ only there tie, and stay in their input order."""
    text = memoryview(orjson.dumps(prompt))
    key = bytearray()
    for start, end in _SPANS:
        if end > len(text):
            break
        key += (zlib.crc32(text[start:end]) & 0xFFFF).to_bytes(2)
    return bytes(key)
