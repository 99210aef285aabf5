"""Python's own values as input: prompts, requests and rows, each written as a line of JSON."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from batchmill.jobs import streams
from batchmill.jobs.endpoints import ENDPOINTS
from batchmill.jobs.errors import InputRefused
from batchmill.jobs.inputs import InputFile
from batchmill.jobs.options import JobOptions
from batchmill.jobs.requests.classes import with_schemas

TEXT_COLUMN = "text"  # what a template calls a plain string

_REQUEST_KEYS = {"custom_id", "method", "url", "body", "model"}
_REQUEST_KEYS |= {endpoint.schema.input_field for endpoint in ENDPOINTS.values()}
_FIRST_KEY = re.compile(r'\s*\{\s*"(\w+)"\s*:')


def inline_file(requests: Iterable[Any]) -> InputFile:
    """Requests held in memory, or made on the fly: each an object, or a line of JSON."""
    return InputFile("requests.jsonl", lambda: streams.as_file(map(_as_line, requests)))


def with_prompts(items: Iterable[Any], options: JobOptions) -> Iterable[Any]:
    """The items, with a request or a row for each string that is not a line of JSON already."""
    follows_line = False
    for item in items:
        if not isinstance(item, str):
            follows_line = isinstance(item, Mapping | bytes)
        elif item.strip() or not follows_line:  # a blank line among requests is no prompt
            follows_line = is_line(item, options)
            item = item if follows_line else _prompt(item, options)
        yield item


def as_json(value: Any) -> Any:
    """The value in JSON's types. pandas' NaN, NaT and NA become None."""
    if isinstance(value, Mapping):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, str | int | float | None):
        return value
    if type(value).__name__ == "ndarray":
        return as_json(value.tolist())
    import pyarrow as pa  # slow to import

    from batchmill.jobs.inputs.cells import cells_of

    try:  # so that a template sees the same text as in a table's cell
        cell = value.as_py() if isinstance(value, pa.Scalar) else value
        return cells_of(pa.array([cell], from_pandas=True))[0]
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return to_jsonable_python(value, inf_nan_mode="null", fallback=str)


def is_line(text: str, options: JobOptions) -> bool:
    """Whether a string is a request or a row in JSON, and not a prompt."""
    if not text.lstrip().startswith("{"):
        return False
    if options.model is None:  # only a request can name a model then
        return True
    try:
        keys = json.loads(text, strict=False).keys()
    except (ValueError, RecursionError):  # a line that is cut short must fail, not run as a prompt
        keys = {first[1]} if (first := _FIRST_KEY.match(text)) else set()
    return bool(keys if options.template else keys & _REQUEST_KEYS)


def _prompt(text: str, options: JobOptions) -> dict[str, Any]:
    if options.template:
        return {TEXT_COLUMN: text}
    if options.embed:
        return {"input": text}
    opening = options.set.get("messages") or []
    if not isinstance(opening, list):
        raise InputRefused("The default for 'messages' should be a list of messages.")
    return {"messages": [*opening, {"role": "user", "content": text}]}


def _as_line(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item).strip().replace(b"\n", b" ") + b"\n"
    if not isinstance(item, str):
        try:
            item = json.dumps(item, allow_nan=False)
        except (TypeError, ValueError):
            item = json.dumps(as_json(with_schemas(item)))
    line: bytes = (item.strip().replace("\n", " ") + "\n").encode(errors="surrogatepass")
    return line
