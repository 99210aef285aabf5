"""A job's defaults for its requests' bodies: `--set KEY=VALUE`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import orjson
from pydantic import ValidationError

from batchmill.jobs.paths import expand
from batchmill.jobs.requests.errors import InvalidRequest, explain, printable, shown, suggestion
from batchmill.jobs.requests.formats import FormatFields
from batchmill.jobs.requests.schema import CHAT_URL, COMPLETIONS_URL, ENDPOINTS

# Fields that say one thing in several ways. A body that has any of them takes no default for it.
_SYNONYMS = (
    frozenset({"max_tokens", "max_completion_tokens"}),
    frozenset({"mirostat", "mirostat_mode"}),
    FormatFields.honoured(),
)
_LEAST: dict[str, dict[str, Any]] = {
    CHAT_URL: {"messages": [{"role": "user", "content": ""}]},
    COMPLETIONS_URL: {"prompt": ""},
}


def parse_defaults(pairs: Iterable[str]) -> dict[str, Any]:
    """A value is JSON if it parses as JSON, and text otherwise. `@path` reads it from a file."""
    known = frozenset[str]().union(*(schema.known() for schema in ENDPOINTS.values()))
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
    for url, schema in ENDPOINTS.items():
        if key in schema.honoured():
            try:
                schema.model_validate({**_LEAST[url], key: value})
            except ValidationError as failure:
                if failure.errors()[0]["loc"][:1] == (key,):
                    complaints.append(explain(failure))
                    continue
            return
    if complaints:
        raise InvalidRequest(f"--set {complaints[0]}", key)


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


class Defaults:
    """Fills the gaps in bodies. A field that only one endpoint has goes to that one's alone."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        anywhere = frozenset[str]().union(*(schema.honoured() for schema in ENDPOINTS.values()))
        self._by_url = {
            url: [
                (key, value, next((names for names in _SYNONYMS if key in names), (key,)))
                for key, value in values.items()
                if key in schema.honoured() or key not in anywhere
            ]
            for url, schema in ENDPOINTS.items()
        }

    def fill(self, url: str, body: dict[str, Any]) -> dict[str, Any]:
        missing = {
            key: value
            for key, value, names in self._by_url[url]
            if all(body.get(name) is None for name in names)
        }
        return body | missing
