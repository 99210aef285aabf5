"""Finds the grammars that the engine would refuse, as some faults show only with a vocabulary."""

from functools import lru_cache
from typing import TYPE_CHECKING

from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.frontend.endpoints.base import ServedModel

if TYPE_CHECKING:
    from batchmill.worker.engine.sampling.grammar import Grammars


class GrammarTrial:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._grammars: Grammars | None = None
        self.failure = lru_cache(maxsize=256)(self._failure)

    def _failure(self, grammar: str) -> RequestFailed | None:
        """What the engine would say as it chose the first token."""
        if self._grammars is None:
            from batchmill.worker.engine.sampling.grammar import Grammars  # it imports torch

            config = self._model.config
            self._grammars = Grammars(
                self._model.tokenizer, config.vocab_size, config.eos_token_ids
            )
        try:
            self._grammars.start(grammar).allowed()
        except RequestFailed as failure:
            return RequestFailed(failure.code, failure.message, failure.param)
        return None
