"""/v1/embeddings."""

import base64
from datetime import date
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from batchmill.jobs.endpoints.embeddings import EmbeddingRequest
from batchmill.jobs.requests.errors import shown
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.frontend.endpoints.base import Prepared, ServedModel
from batchmill.worker.frontend.endpoints.pooling import (
    PoolingHandler,
    pooled_rows,
    unit_rows,
    usage_of,
)
from batchmill.worker.frontend.processing.passages import Passage, Place, places_in
from batchmill.worker.tokenizing.frames import Frame


class EmbeddingHandler(PoolingHandler[EmbeddingRequest]):
    url = EmbeddingRequest.url

    @classmethod
    def serves(cls, model: ServedModel) -> bool:
        return model.config.pooling is not None and model.config.pooling.task == "embed"

    def _passages(self, request: EmbeddingRequest, today: date) -> list[Passage]:
        if (request.dimensions or 0) > (width := self._pooling.width):
            reason = f"'dimensions' is {request.dimensions}, and this model's vectors have {width}."
            raise RequestFailed("invalid_request", reason, "dimensions")
        prompt, places = self._prompt(request.prompt_name), places_in("input", len(request.inputs))
        return [
            self._to_embed(given, prompt, place, today, request.add_special_tokens)
            if isinstance(given, str)
            else self._of_token_ids(given, place)
            for given, place in zip(request.inputs, places, strict=True)
        ]

    def render(
        self, prepared: Prepared[EmbeddingRequest], completions: list[Completion]
    ) -> dict[str, Any]:
        request, pooling = prepared.request, self._pooling
        vectors, width = pooled_rows(completions), request.dimensions or pooling.default_dimensions
        if request.normalize or request.dimensions:  # else sentence-transformers' order holds
            vectors = vectors[:, :width]
        if pooling.normalize if request.normalize is None else request.normalize:
            vectors = unit_rows(vectors).astype("<f4")
        write = _as_base64 if request.encoding_format == "base64" else _as_numbers
        data = [
            {"object": "embedding", "index": index, "embedding": write(vector)}
            for index, vector in enumerate(vectors[:, :width])
        ]
        return {"object": "list", "usage": usage_of(prepared, completions), "data": data}

    def _prompt(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if name is None:
            return self._pooling.default_prompt
        if name not in prompts:
            known = f"has {shown(list(prompts))}" if prompts else "declares no prompts"
            reason = f"'prompt_name' is {shown(name)}, and this model {known}."
            raise RequestFailed("invalid_request", reason, "prompt_name")
        return prompts[name]

    def _of_token_ids(self, ids: list[int], place: Place) -> Passage:
        """Nothing is added to them, but truncation keeps the special tokens that end them."""
        after = list(self._frame.after)
        return Passage([ids], Frame(), place, after if ids[-len(after) :] == after else ())


def _as_base64(vector: NDArray[np.float32]) -> str:
    return base64.b64encode(vector.tobytes()).decode()


def _as_numbers(vector: NDArray[np.float32]) -> orjson.Fragment:
    """Each in the fewest digits that give back its float32."""
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
