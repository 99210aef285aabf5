"""What a request may say: the schema, and the check that makes an input item a line to run."""

from batchmill.jobs.requests.defaults import parse_defaults
from batchmill.jobs.requests.errors import InvalidRequest
from batchmill.jobs.requests.lines import BadLine, GoodLine, Source
from batchmill.jobs.requests.schema import (
    CHAT_URL,
    COMPLETIONS_URL,
    ChatRequest,
    CompletionRequest,
    Request,
    parse_request,
    wants_json,
)

__all__ = [
    "CHAT_URL",
    "COMPLETIONS_URL",
    "BadLine",
    "ChatRequest",
    "CompletionRequest",
    "GoodLine",
    "InvalidRequest",
    "Request",
    "Source",
    "parse_defaults",
    "parse_request",
    "wants_json",
]
