"""What embeddings, reranking and scores share: each text or pair is one engine request."""

from abc import abstractmethod
from datetime import date
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchmill.jobs.endpoints.pooling import PoolingRequest
from batchmill.worker.engine.request import Completion, EngineRequest, RequestFailed
from batchmill.worker.frontend.endpoints.base import Draft, EndpointHandler, Prepared, ServedModel
from batchmill.worker.frontend.processing.pair_prompts import Template, around_text
from batchmill.worker.frontend.processing.passages import Passage, PassageEncoder, Place
from batchmill.worker.frontend.processing.prompts import Prompt, Tokenized
from batchmill.worker.models.pooling import Pooling
from batchmill.worker.tokenizing.frames import Frame

RequestT = TypeVar("RequestT", bound=PoolingRequest)

_TINY_NORM = 1e-12  # as torch's `normalize` has it


class PoolingHandler(EndpointHandler[RequestT]):
    def __init__(self, model: ServedModel, pooling: Pooling | None = None) -> None:
        super().__init__(model)
        pooling = pooling or model.config.pooling
        assert pooling is not None
        self._model, self._pooling = model, pooling
        self._encoder = PassageEncoder(model.tokenizer, pooling.max_length, model.config.vocab_size)

    @abstractmethod
    def _passages(self, request: RequestT, today: date) -> list[Passage]:
        """Raises RequestFailed."""

    def prepare(self, request: RequestT, seed: int, today: date, job: str) -> Prepared[RequestT]:
        return self.draft(request, seed, today, job).finish({})

    def draft(self, request: RequestT, seed: int, today: date, job: str) -> Draft:
        passages, answers = self._passages(request, today), self._pooling.answer_tokens

        def finish(tokenized: Tokenized) -> Prepared[RequestT]:
            encoded = self._encoder.encode(request, passages, tokenized)
            engine_requests = [
                EngineRequest(tokens, 0, job=job, candidates=(answers,))
                if answers
                else EngineRequest(tokens, 0, job=job, pooled=True, second_segment=second_segment)
                for tokens, second_segment in encoded
            ]
            return Prepared(request, [Prompt(tokens) for tokens, _ in encoded], engine_requests)

        return Draft(finish, self._encoder.texts(passages), len(passages))

    def tells_dates_apart(self, request: RequestT, one: date, other: date) -> bool:
        return self._passages(request, one) != self._passages(request, other)

    @cached_property
    def _template(self) -> Template:
        return Template(self._model.folder, self._tokenizer, self._pooling)

    @cached_property
    def _frame(self) -> Frame:
        return readable(self._tokenizer.frame)

    def _to_embed(
        self, text: str, prompt: str, place: Place, today: date, is_framed: bool = True
    ) -> Passage:
        if self._pooling.template_variables is not None and (
            rendered := self._template.render(prompt, today, user=text)
        ):
            opening, ending = around_text(
                lambda mark: self._template.render(prompt, today, user=mark)
            )
            return Passage(
                [rendered], Frame(), place, self._tokenizer.encode(ending, False), opening
            )
        if prompt and not self._pooling.pools_prompt:
            reason = "This model leaves prompts out of its pooling (include_prompt), which is not "
            raise RequestFailed("unsupported_parameter", reason + "supported.", "model")
        return Passage(
            [prompt + text], self._frame if is_framed else Frame(), place, opening=prompt
        )


def readable(frame: Frame | None) -> Frame:
    if frame is None:
        reason = "This model's tokenizer does more than add special tokens around each text."
        raise RequestFailed("invalid_request", reason, "model")
    return frame


def pooled_rows(completions: list[Completion]) -> NDArray[np.float32]:
    joined = b"".join([completion.pooled or b"" for completion in completions])
    return np.frombuffer(joined, "<f4").reshape(len(completions), -1)


def unit_rows(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    """NumPy sums each row of a contiguous array in one order, however many rows there are."""
    wide = rows.astype(np.float64, order="C")
    wide /= np.maximum(np.sqrt(np.square(wide).sum(axis=1, keepdims=True)), _TINY_NORM)
    return wide


def usage_of(prepared: Prepared[Any], completions: list[Completion]) -> dict[str, Any]:
    tokens = sum(len(prompt.tokens) for prompt in prepared.prompts)
    usage: dict[str, Any] = {"prompt_tokens": tokens, "total_tokens": tokens}
    if cached := sum(completion.cached_tokens for completion in completions):
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage
