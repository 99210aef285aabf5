"""What embeddings, reranking and scores share. The extra fields are vLLM's."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import orjson
from pydantic import AfterValidator, Field

from batchmill.jobs.endpoints.base import Endpoint, Request
from batchmill.jobs.records import RESPONSE_FIELD, AnswerUsage
from batchmill.jobs.requests.errors import refusal
from batchmill.jobs.requests.fields import Integer

MAX_TEXTS = 2048  # in one line, as OpenAI allows


def few_enough(texts: list[Any]) -> list[Any]:
    if not texts:
        raise refusal("must not be empty.")
    if len(texts) > MAX_TEXTS:
        raise refusal(f"may hold at most {MAX_TEXTS} texts; spread them over lines.")
    return texts


def _not_zero(tokens: int) -> int:
    if tokens == 0:
        raise refusal("should be at least 1, or -1 to fit.")
    return tokens


class PoolingRequest(Request):
    HARMLESS = frozenset({"user", "metadata", "request_id", "priority", "cache_salt"})
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {"truncation_side": ("right",)}

    truncate_prompt_tokens: (
        Annotated[Integer, Field(ge=-1, lt=2**31), AfterValidator(_not_zero)] | None
    ) = None

    @property
    def uses_job_seed(self) -> bool:
        return False


class PoolingEndpoint(Endpoint):
    """An endpoint that generates nothing."""

    outputs_field: ClassVar[str] = "data"  # the last of an answer, and nearly all of its bytes

    def count(self, answer: dict[str, Any]) -> AnswerUsage:
        usage = answer["usage"]
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        return AnswerUsage(usage["prompt_tokens"], cached_tokens=cached)

    def outline(self, record: bytes) -> dict[str, Any]:
        start = record.index(RESPONSE_FIELD) + len(RESPONSE_FIELD)
        end = record.index(b',"%b":' % self.outputs_field.encode(), start)
        answer: dict[str, Any] = orjson.loads(record[start:end] + b"}}")["body"]
        return answer
