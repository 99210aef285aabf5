"""/v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, PlainValidator

from batchmill.jobs.endpoints.base import TextPart
from batchmill.jobs.endpoints.completions import as_prompts
from batchmill.jobs.endpoints.pooling import PoolingEndpoint, PoolingRequest, few_enough
from batchmill.jobs.requests.fields import Integer

_OWN_FIELDS = ("dimensions", "encoding_format", "normalize", "prompt_name")


class EmbeddingRequest(PoolingRequest):
    url = "/v1/embeddings"
    input_field = "input"
    minimal_body = {"input": ""}  # noqa: RUF012
    NEUTRAL = {  # noqa: RUF012
        **PoolingRequest.NEUTRAL,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    inputs: Annotated[
        list[str | list[int]], PlainValidator(lambda given: few_enough(as_prompts(given)))
    ] = Field(alias="input")
    dimensions: Annotated[Integer, Field(ge=1, lt=2**31)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True
    normalize: bool | None = None
    prompt_name: str | None = None

    @classmethod
    def is_implied_by(cls, body: dict[str, Any]) -> bool:
        """/v1/responses takes `input` too, but none of these fields, and only lists of objects."""
        match body.get("input"):
            case None:
                return False
            case [str() | int() | list(), *_]:
                return True
        return any(body.get(name) is not None for name in _OWN_FIELDS)


class EmbeddingEndpoint(PoolingEndpoint):
    schema = EmbeddingRequest
    id_prefix = "embd-"

    def prompt_parts(self, body: dict[str, Any]) -> list[TextPart]:
        return [
            TextPart("input", each if isinstance(each, str) else orjson.dumps(each).decode())
            for each in as_prompts(body["input"])
        ]

    def answer_parts(self, answer: dict[str, Any]) -> list[TextPart]:
        return [
            TextPart("", _as_json(entry["embedding"]), is_vector=True) for entry in answer["data"]
        ]


def _as_json(embedding: list[float] | str) -> str:
    """Base64 is spelt out too, as a spreadsheet takes one that starts with `+` for a formula."""
    if isinstance(embedding, list):
        return orjson.dumps(embedding).decode()
    import numpy as np  # the command line starts faster without it

    vector = np.frombuffer(base64.b64decode(embedding), "<f4")
    return orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY).decode()
