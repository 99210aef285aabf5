"""Why a line is refused, in words that say what to change."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from batchmill.jobs.records import Problem

INVALID_JSON = "invalid_json"
INVALID_REQUEST = "invalid_request"
UNSUPPORTED = "unsupported_parameter"
TOO_LARGE = "line_too_large"

_MAX_NAME = 64
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = _MAX_NAME, 2


class InvalidRequest(Exception):
    """Carries the `Problem` of a line that cannot run out of the check that found it."""

    def __init__(self, message: str, param: str | None = None, code: str = INVALID_REQUEST) -> None:
        super().__init__(message)
        self.problem = Problem(code, message, param)


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    return _SHORT.repr(value)


def printable(text: str) -> str:
    """`text` with any half of a surrogate pair spelt out, so that it encodes as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that names the nearest of `known`, or nothing if none is near."""
    nearest = get_close_matches(name[:_MAX_NAME].lower(), list(known), n=1, cutoff=0.72)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def refusal(reason: str, code: str = INVALID_REQUEST) -> PydanticCustomError:
    """For a validator to raise. `reason` continues a sentence that starts with the field."""
    return PydanticCustomError(code, "{reason}", {"reason": reason})


def explain(failure: ValidationError) -> InvalidRequest:
    """The first of pydantic's complaints, as one sentence."""
    error = failure.errors(include_url=False)[0]
    steps = [step[:_MAX_NAME] if isinstance(step, str) else step for step in error["loc"]]
    code, details = error["type"], error.get("ctx", {})
    if "field" in details:
        steps.append(details["field"][:_MAX_NAME])
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]

    if code in (INVALID_REQUEST, UNSUPPORTED):
        reason = details["reason"]
    elif code == "missing":
        reason = "is required."
    elif code in ("too_short", "string_too_short"):
        reason = "must not be empty."
    elif code == "too_long":
        reason = f"may hold at most {details['max_length']} items."
    elif code in ("model_type", "dict_type"):
        reason = f"should be an object, not {shown(error['input'])}."
    else:
        reason = f"{error['msg'].removeprefix('Input ')}, not {shown(error['input'])}."
    return InvalidRequest(
        f"'{path or 'body'}' {reason}",
        str(steps[0]) if steps else "body",
        UNSUPPORTED if code == UNSUPPORTED else INVALID_REQUEST,
    )


def field_refusal(field: str, reason: str, code: str = INVALID_REQUEST) -> PydanticCustomError:
    """Like `refusal`, for a validator of a whole object, which must say which field it means."""
    return PydanticCustomError(code, "{reason}", {"reason": reason, "field": field})
