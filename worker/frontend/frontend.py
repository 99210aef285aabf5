"""Routes each request to its endpoint's handler. It needs a model's small files, not weights."""

from datetime import date
from pathlib import Path
from typing import Any

from batchmill.jobs.endpoints.base import Request
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.frontend.endpoints import HANDLERS
from batchmill.worker.frontend.endpoints.base import Prepared, ServedModel
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.tokenizing.tokenizer import load_tokenizer


class Frontend:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        """Raises ModelError, or ModelUnavailable if a file cannot be read."""
        model = ServedModel(folder, config, load_tokenizer(folder))
        self._handlers = {handler.url: handler(model) for handler in HANDLERS}

    def prepare(self, request: Request, seed: int, today: date, job: str = "") -> Prepared:
        return self._handlers[request.url].prepare(request, seed, today, job)

    def render(self, prepared: Prepared, completions: list[Completion]) -> dict[str, Any]:
        request = prepared.request
        return self._handlers[request.url].render(request, prepared, completions)

    def explain(self, prepared: Prepared, failure: RequestFailed) -> RequestFailed:
        request = prepared.request
        return self._handlers[request.url].explain(request, prepared, failure)
