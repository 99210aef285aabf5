"""Tells whether two lines ask one model the same thing."""

import hashlib
from contextlib import suppress
from typing import Any

import orjson

from batchmill.jobs.endpoints import ENDPOINTS, parse_request
from batchmill.jobs.records import Line
from batchmill.jobs.requests.errors import InvalidRequest


def request_digest(url: str, body: dict[str, Any]) -> bytes:
    """A digest of a checked body, less its model and the fields that cannot change its answer.

    Only the top level is sorted, since the order within a schema or a tool changes the answer.
    """
    harmless = ENDPOINTS[url].schema.HARMLESS
    fields = {  # no deeper than the body, which may be as deep as orjson allows
        name: value
        for name, value in sorted(body.items())
        if value is not None and name != "model" and name not in harmless
    }
    return hashlib.blake2b(url.encode() + orjson.dumps(fields), digest_size=16).digest()


def shared_digest(line: Line) -> bytes:
    """The line's digest if every line with that digest has its answer, and else nothing."""
    body = orjson.loads(line.body)
    with suppress(InvalidRequest):  # an earlier release may have accepted it
        if not parse_request(line.url, body).uses_job_seed:
            return request_digest(line.url, body)
    return b""
