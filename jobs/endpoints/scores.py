"""/v1/rerank and /v1/score, in vLLM's shapes. Both score pairs of a query and a document."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self

import orjson
from pydantic import Field, PlainValidator, model_validator

from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.endpoints.pooling import PoolingEndpoint, PoolingRequest, few_enough
from batchmill.jobs.requests.errors import field_refusal, refusal, shown
from batchmill.jobs.requests.fields import Integer

MAX_PAIRED_CHARACTERS = 32_000_000
# vLLM has had each of these names for the two sides of /v1/score.
_QUERY_FIELDS = ("text_1", "queries", "data_1")
_DOCUMENT_FIELDS = ("text_2", "documents", "items", "data_2")


def _as_text(given: Any) -> str:
    match given:
        case str(text):
            return text
        case {"text": str(text)} if len(given) == 1:  # as Cohere and Jina take a document
            return text
    raise refusal(f"should be text or a list of texts, and holds {shown(given)}.")


def _as_texts(given: Any) -> list[str]:
    return [_as_text(each) for each in few_enough(given if isinstance(given, list) else [given])]


Texts = Annotated[list[str], PlainValidator(_as_texts)]


class PairsRequest(PoolingRequest):
    instruction: str | None = None
    use_activation: bool = True

    @property
    @abstractmethod
    def pairs(self) -> list[tuple[str, str]]:
        """Each query with its document."""

    @property
    def query_field(self) -> str:
        return "query"

    @property
    def documents_field(self) -> str:
        return "documents"

    @model_validator(mode="after")
    def _pairs_fit(self) -> Self:
        """A long query is repeated for each document."""
        shared = len(self.instruction or "")
        size = sum(shared + len(query) + len(document) for query, document in self.pairs)
        if size > MAX_PAIRED_CHARACTERS:
            reason = (
                f"come to {size:,} characters, each with its query, and one line may have "
                f"{MAX_PAIRED_CHARACTERS:,}. Spread them over lines."
            )
            raise field_refusal(self.documents_field, reason)
        return self


class RerankRequest(PairsRequest):
    url = "/v1/rerank"
    input_field = "query"
    minimal_body = {"query": "", "documents": [""]}  # noqa: RUF012

    query: str
    documents: Texts
    top_n: Annotated[Integer, Field(ge=0, lt=2**31)] = 0  # 0: all
    return_documents: bool = True

    @classmethod
    def is_implied_by(cls, body: dict[str, Any]) -> bool:
        """`query` alone is more likely a table's column."""
        return super().is_implied_by(body) and body.get("documents") is not None

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(self.query, document) for document in self.documents]


class ScoreRequest(PairsRequest):
    url = "/v1/score"
    input_field = "text_1"
    minimal_body = {"text_1": "", "text_2": ""}  # noqa: RUF012
    NEUTRAL = {**PairsRequest.NEUTRAL, "encoding_format": ("float",)}  # noqa: RUF012

    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    @classmethod
    def is_implied_by(cls, body: dict[str, Any]) -> bool:
        sides = _QUERY_FIELDS, _DOCUMENT_FIELDS
        return all(any(body.get(name) is not None for name in names) for names in sides)

    @property
    def query_field(self) -> str:
        return self._field_among(_QUERY_FIELDS)

    @property
    def documents_field(self) -> str:
        return self._field_among(_DOCUMENT_FIELDS)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        queries = getattr(self, self.query_field)
        documents = getattr(self, self.documents_field)
        if len(queries) not in (1, len(documents)):
            reason = f"has {len(documents)} texts for {len(queries)}; give one for each query."
            raise field_refusal(self.documents_field, reason)
        return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))

    def _field_among(self, names: tuple[str, ...]) -> str:
        given = [name for name in names if name in self.model_fields_set]
        if not given:
            raise field_refusal(names[0], "is required.")
        if len(given) > 1:
            raise field_refusal(given[1], f"is another name for '{given[0]}'; keep one.")
        return given[0]


class _PairsEndpoint(PoolingEndpoint):
    schema: ClassVar[type[PairsRequest]]

    def prompt_parts(self, body: dict[str, Any]) -> list[TextPart]:
        parts, previous = [], None
        for query, document in self.schema.model_validate(body).pairs:
            if query != previous:
                parts.append(TextPart("query", previous := query))
            parts.append(TextPart("document", document))
        return parts

    def sort_value(self, body: dict[str, Any]) -> Any:
        return [body.get(name) for name in ("instruction", "query", *_QUERY_FIELDS)]


class RerankEndpoint(_PairsEndpoint):
    schema = RerankRequest
    id_prefix = "rerank-"
    outputs_field = "results"

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        keys = "index", "relevance_score"
        ranking = [{key: result[key] for key in keys} for result in answer["results"]]
        scores = {result["index"]: result["relevance_score"] for result in ranking}
        return [TextPart("", orjson.dumps(ranking).decode(), scores=scores)]


class ScoreEndpoint(_PairsEndpoint):
    schema = ScoreRequest
    id_prefix = "score-"

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        return [
            TextPart("", orjson.dumps(entry["score"]).decode(), scores={index: entry["score"]})
            for index, entry in enumerate(answer["data"])
        ]
