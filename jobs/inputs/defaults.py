"""A job's defaults for its requests' bodies: `--set KEY=VALUE`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import orjson
from pydantic import ValidationError

from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.endpoints.completions import CompletionRequest
from batchmill.jobs.inputs.items import InputError
from batchmill.jobs.paths import expand
from batchmill.jobs.requests.errors import InvalidRequest, explain, printable, shown, suggestion
from batchmill.jobs.requests.formats import FormatFields

# Fields that say one thing in several ways. A body that has any of them takes no default for it.
_SYNONYMS = (
    frozenset({"max_tokens", "max_completion_tokens"}),
    frozenset({"seed", "random_seed"}),
    frozenset({"mirostat", "mirostat_mode"}),
    FormatFields.honoured() | {"labels"},
)
_CLOSING = "disable_additional_properties"


def parse_defaults(pairs: Iterable[str]) -> dict[str, Any]:
    """A value is JSON if it parses as JSON, and text otherwise. `@path` reads it from a file."""
    known = {name for endpoint in ENDPOINTS.values() for name in endpoint.schema.known()}
    defaults = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or printable(pair) != pair:
            raise InvalidRequest(f"--set takes KEY=VALUE in UTF-8, not {shown(pair)}.")
        if (key := key.strip()) not in known:
            hint = suggestion(key, known)
            raise InvalidRequest(f"--set {shown(key)} is not a field of a request.{hint}", key)
        defaults[key] = text = read_argument(text)
        with suppress(orjson.JSONDecodeError):
            defaults[key] = orjson.loads(text)
        _check_alone(key, defaults[key])
    return defaults


def _check_alone(key: str, value: Any) -> None:
    """Refuse a value that would fail every line, whatever else the line said."""
    complaints = []
    for schema in (endpoint.schema for endpoint in ENDPOINTS.values()):
        if key in schema.honoured():
            try:
                schema.model_validate({**schema.minimal_body, key: value})
            except ValidationError as failure:
                if failure.errors()[0]["loc"][:1] == (key,):
                    complaints.append(explain(failure))
                    continue
            return
    if complaints:
        raise InvalidRequest(f"--set {complaints[0]}", key)


def check_beside_labels(values: Mapping[str, Any], labels: list[str]) -> None:
    """Refuse a default that would fail every line with --labels, and none without."""
    for schema in ChatRequest, CompletionRequest:
        body = Defaults(values).fill(schema.url, schema.minimal_body)
        try:
            parse_request(schema.url, body)
        except InvalidRequest:
            continue
        try:
            parse_request(schema.url, body | {"labels": labels})
        except InvalidRequest as error:
            raise InputError(f"--set {error}") from None


def read_argument(text: str) -> str:
    """The text itself, or for `@path` that file's, less its last line break."""
    if not text.startswith("@"):
        return text
    try:
        data = expand(text[1:]).read_bytes()
        content = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {text[1:]}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{text[1:]} is not UTF-8 text; save it as UTF-8.") from None
    return content.replace("\r\n", "\n").removesuffix("\n")


def read_schema(text: str) -> Any:
    """`--schema`: JSON, or `@path`."""
    try:
        return orjson.loads(read_argument(text))
    except orjson.JSONDecodeError as error:
        if text.startswith("@"):
            raise InvalidRequest(f"--schema: {text[1:]} is not valid JSON: {error}.") from None
        hint = "Name a file as @FILE." if text[:1] != "{" else f"It is not valid JSON: {error}."
        raise InvalidRequest(f"--schema cannot read {shown(text)}. {hint}") from None


class Defaults:
    """Fills the gaps in bodies. A default is not given to an endpoint that lacks its field."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        honoured = {url: endpoint.schema.honoured() for url, endpoint in ENDPOINTS.items()}
        anywhere = frozenset[str]().union(*honoured.values())
        self._by_url = {
            url: [
                (key, value, next((names for names in _SYNONYMS if key in names), (key,)))
                for key, value in values.items()
                if key in honoured[url] or key not in anywhere
            ]
            for url in ENDPOINTS
        }

    def fill(self, url: str, body: dict[str, Any]) -> dict[str, Any]:
        # The switch that closes objects is no format: it goes with a format from either side.
        switch, stated = _switch_in(body), body
        if switch and body["structured_outputs"] == switch:
            stated = body | {"structured_outputs": None}
        missing = {}
        for key, value, names in self._by_url[url]:
            switch = switch or _switch_in({key: value})
            if all(stated.get(name) is None for name in names):
                missing[key] = value
        filled = body | missing
        if switch and isinstance(options := filled.get("structured_outputs"), dict | None):
            filled["structured_outputs"] = (options or {}) | switch
        return filled


def _switch_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    options = fields.get("structured_outputs")
    is_set = isinstance(options, dict) and options.get(_CLOSING) is not None
    return {_CLOSING: fields["structured_outputs"][_CLOSING]} if is_set else {}
