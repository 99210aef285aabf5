"""Between OpenAI's shapes and the engine's: requests become tokens, and tokens become bodies."""

from datetime import date
from pathlib import Path
from typing import Any

from batchmill.jobs.endpoints.base import Request
from batchmill.worker.engine.request import Completion, RequestFailed
from batchmill.worker.frontend.endpoints import HANDLERS
from batchmill.worker.frontend.endpoints.base import Draft, Prepared, ServedModel
from batchmill.worker.frontend.endpoints.unserved import UnservedHandler
from batchmill.worker.frontend.grammar_trial import GrammarTrial
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.tokenizing.tokenizer import load_tokenizer


class Frontend:
    """Routes each request to its endpoint's handler. It needs no weights."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        """Raises ModelError, or ModelUnavailable if a file cannot be read."""
        model = ServedModel(folder, config, load_tokenizer(folder))
        if config.pooling and config.pooling.lower_case:
            model.tokenizer.lower_case()
        self._handlers = {
            handler.url: handler(model) if handler.serves(model) else UnservedHandler(model)
            for handler in HANDLERS
        }
        self.tokenizer = model.tokenizer
        self._trial = GrammarTrial(model)

    def prepare(self, request: Request, seed: int, today: date, job: str = "") -> Prepared[Any]:
        return self._handlers[request.url].prepare(request, seed, today, job)

    def draft(self, request: Request, seed: int, today: date, job: str = "") -> Draft:
        return self._handlers[request.url].draft(request, seed, today, job)

    def try_grammars(self, prepared: Prepared[Any]) -> None:
        """With no engine at hand, raise the RequestFailed that it would give for a grammar."""
        for request in prepared.engine_requests:
            if request.grammar and (failure := self._trial.failure(request.grammar)):
                raise self.explain(prepared, failure)

    def render(self, prepared: Prepared[Any], completions: list[Completion]) -> dict[str, Any]:
        return self._handlers[prepared.request.url].render(prepared, completions)

    def tells_dates_apart(self, request: Request, one: date, other: date) -> bool:
        return self._handlers[request.url].tells_dates_apart(request, one, other)

    def notice(self, request: Request) -> str | None:
        return self._handlers[request.url].notice(request)

    def explain(self, prepared: Prepared[Any], failure: RequestFailed) -> RequestFailed:
        return self._handlers[prepared.request.url].explain(prepared, failure)
