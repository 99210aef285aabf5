"""The job layer's half of each endpoint: it parses requests, and counts and shows answers.

The half that needs a tokenizer is in `worker.frontend.endpoints`, under the same URL.
"""

import re
from typing import Any

import orjson
from pydantic import ValidationError

from batchmill.jobs.endpoints.base import Endpoint, Request
from batchmill.jobs.endpoints.chat import ChatEndpoint
from batchmill.jobs.endpoints.completions import CompletionEndpoint
from batchmill.jobs.endpoints.embeddings import EmbeddingEndpoint
from batchmill.jobs.endpoints.responses import ResponsesEndpoint
from batchmill.jobs.endpoints.scores import RerankEndpoint, ScoreEndpoint
from batchmill.jobs.records import RESPONSE_FIELD
from batchmill.jobs.requests.errors import INVALID_JSON, UNSUPPORTED, InvalidRequest, explain

# A line with no URL goes to the first endpoint that its body implies.
ENDPOINTS: dict[str, Endpoint] = {
    endpoint.schema.url: endpoint
    for endpoint in (
        ChatEndpoint(),
        CompletionEndpoint(),
        EmbeddingEndpoint(),
        ResponsesEndpoint(),
        RerankEndpoint(),
        ScoreEndpoint(),
    )
}

_ANSWER_ID = re.compile(rb'"body":\{"id":"([^"]*)"')
_FINGERPRINT = re.compile(rb'"system_fingerprint":"([^"]*)"')


def parse_request(url: str, body: bytes | dict[str, Any]) -> Request:
    """Check a body against its endpoint's schema. Raises InvalidRequest."""
    schema = ENDPOINTS[url].schema
    try:
        return schema.model_validate(body if isinstance(body, dict) else orjson.loads(body))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not JSON: {error.msg}.", code=INVALID_JSON) from None
    except ValidationError as error:
        invalid = explain(error)
    field = invalid.problem.param
    owners = [other for other, endpoint in ENDPOINTS.items() if field in endpoint.schema.honoured()]
    if owners and url not in owners and field not in schema.explained():
        raise InvalidRequest(
            f"'{field}' is supported only by {' and '.join(owners)}.", field, UNSUPPORTED
        )
    raise invalid


def endpoint_of(answer_id: str) -> Endpoint:
    """A record holds no URL, so its body's `id` tells its endpoint. Raises ValueError."""
    for endpoint in ENDPOINTS.values():
        if answer_id.startswith(endpoint.id_prefix):
            return endpoint
    raise ValueError("no endpoint gives such an answer")


def fingerprint_of(record: bytes) -> str:
    """A result's `system_fingerprint`, which comes before any of its text."""
    found = _FINGERPRINT.search(record, record.index(RESPONSE_FIELD))
    return found[1].decode(errors="replace") if found else ""


def outline_answer(record: bytes) -> tuple[Endpoint, dict[str, Any]]:
    """A result's endpoint, and enough of its body to count it. Raises ValueError."""
    found = _ANSWER_ID.search(record, record.index(RESPONSE_FIELD))
    endpoint = endpoint_of(found[1].decode() if found else "")
    return endpoint, endpoint.outline(record)
