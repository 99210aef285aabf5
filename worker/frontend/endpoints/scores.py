"""/v1/rerank and /v1/score: a reranker's logit, or the cosine of an embedding model's vectors."""

import math
from datetime import date
from functools import cached_property
from typing import Any, TypeVar

from batchmill.jobs.endpoints.scores import PairsRequest, RerankRequest, ScoreRequest
from batchmill.worker.engine.request import Completion
from batchmill.worker.frontend.endpoints.base import Prepared, ServedModel
from batchmill.worker.frontend.endpoints.pooling import (
    PoolingHandler,
    pooled_rows,
    readable,
    unit_rows,
    usage_of,
)
from batchmill.worker.frontend.processing.pair_prompts import QWEN_FAMILY, PairPrompts
from batchmill.worker.frontend.processing.passages import Passage, Place, places_in
from batchmill.worker.models.pooling import MODULES_FILE, Pooling
from batchmill.worker.tokenizing.frames import Frame

RequestT = TypeVar("RequestT", bound=PairsRequest)


def _pooling_of(model: ServedModel) -> Pooling | None:
    """Nothing in the files of the first Qwen3-Rerankers tells them from Qwen3's chat models."""
    config = model.config
    if config.pooling or config.family != QWEN_FAMILY or (model.folder / MODULES_FILE).is_file():
        return config.pooling
    yes, no = (model.tokenizer.encode(word, False) for word in ("yes", "no"))
    if len(yes) != 1 or len(no) != 1 or max(*yes, *no) >= config.vocab_size:
        return None
    length, tokens = config.context_length, (*yes, *no)
    return Pooling(
        "score", "last", length, 1, sigmoid=True, answer_tokens=tokens, template_variables={}
    )


class _PairsHandler(PoolingHandler[RequestT]):
    def __init__(self, model: ServedModel) -> None:
        super().__init__(model, _pooling_of(model))

    @classmethod
    def serves(cls, model: ServedModel) -> bool:
        return _pooling_of(model) is not None

    @cached_property
    def _prompts(self) -> PairPrompts | None:
        folder, config, tokenizer = self._model
        return PairPrompts.find(folder, config.family, tokenizer, self._pooling)

    def _passages(self, request: RequestT, today: date) -> list[Passage]:
        pairs, default = request.pairs, self._pooling.default_prompt
        instruction = default if request.instruction is None else request.instruction
        embeds, queries = self._pooling.task == "embed", dict.fromkeys(query for query, _ in pairs)
        places = places_in(request.documents_field, len(pairs), is_paired=not embeds)
        placed = zip(pairs, places, strict=True)
        if embeds:
            of_query = Place(request.query_field)
            return [
                *(self._to_embed(text, default, place, today) for (_, text), place in placed),
                *(self._to_embed(query, instruction, of_query, today) for query in queries),
            ]
        if prompts := self._prompts:
            openings = {query: prompts.opening(instruction, query, today) for query in queries}
            return [
                Passage(
                    [prompts.render(instruction, query, document, today)],
                    *(Frame(), place, prompts.ending, openings[query]),
                )
                for (query, document), place in placed
            ]
        frame = readable(self._tokenizer.pair_frame)
        return [
            Passage([instruction + query, text], frame, place) for (query, text), place in placed
        ]

    def _scores(self, request: RequestT, completions: list[Completion]) -> list[float]:
        if self._pooling.task == "embed":
            queries = [query for query, _ in request.pairs]
            row_of = {query: row for row, query in enumerate(dict.fromkeys(queries), len(queries))}
            units = unit_rows(pooled_rows(completions)[:, : self._pooling.default_dimensions])
            products = units[: len(queries)] * units[[row_of[query] for query in queries]]
            cosines: list[float] = products.sum(axis=1).tolist()
            return cosines
        if self._pooling.answer_tokens:  # two logprobs differ as their logits do
            logits = [yes - no for yes, no in (c.candidate_logprobs or [] for c in completions)]
        else:
            logits = pooled_rows(completions)[:, 0].tolist()
        return (
            [*map(_sigmoid, logits)] if self._pooling.sigmoid and request.use_activation else logits
        )


def _sigmoid(logit: float) -> float:
    smaller = math.exp(-abs(logit))  # it cannot overflow
    return (1 if logit >= 0 else smaller) / (1 + smaller)


class RerankHandler(_PairsHandler[RerankRequest]):
    url = RerankRequest.url

    def render(
        self, prepared: Prepared[RerankRequest], completions: list[Completion]
    ) -> dict[str, Any]:
        request = prepared.request
        scores, results = self._scores(request, completions), []
        for index in sorted(range(len(scores)), key=lambda at: -scores[at])[
            : request.top_n or None
        ]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if request.return_documents:
                result["document"] = {"text": request.documents[index]}
            results.append(result)
        return {"usage": usage_of(prepared, completions), "results": results}


class ScoreHandler(_PairsHandler[ScoreRequest]):
    url = ScoreRequest.url

    def render(
        self, prepared: Prepared[ScoreRequest], completions: list[Completion]
    ) -> dict[str, Any]:
        scores = enumerate(self._scores(prepared.request, completions))
        data = [{"object": "score", "index": index, "score": score} for index, score in scores]
        usage = usage_of(prepared, completions) | {"completion_tokens": 0}
        return {"object": "list", "usage": usage, "data": data}
