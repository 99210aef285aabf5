"""Stands in for an endpoint that the model cannot serve, and says why."""

from datetime import date
from functools import cached_property
from typing import Any, NoReturn

from batchmill.jobs.endpoints.base import Request
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.frontend.endpoints.base import EndpointHandler, Prepared, ServedModel
from batchmill.worker.models.pooling import HOW_TO_EMBED, MODULES_FILE, declared_pooling


class UnservedHandler(EndpointHandler[Request]):
    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._model = model

    def prepare(self, request: Request, seed: int, today: date, job: str) -> NoReturn:
        reason = f"This model cannot answer {request.url}: {self._cause}"
        raise RequestFailed("invalid_request", reason, "model")

    def render(self, prepared: Prepared[Request], completions: list[Completion]) -> dict[str, Any]:
        raise AssertionError("nothing was prepared")

    @cached_property
    def _cause(self) -> str:
        folder, config, _ = self._model
        if config.pooling and config.pooling.task == "embed":
            return f"it makes embeddings. {HOW_TO_EMBED}"
        if config.pooling:
            return "it scores pairs of texts. Use /v1/rerank or /v1/score."
        if (folder / MODULES_FILE).is_file():
            try:
                settings = Fields.read(folder / "config.json")
                declared_pooling(folder, settings, config.context_length, is_encoder=False)
            except ModelError as error:
                return f"it can only generate text here. {error}"
        return (
            f"it generates text, and has no {MODULES_FILE} that says how to embed or score. "
            "Use an embedding model or a reranker."
        )
