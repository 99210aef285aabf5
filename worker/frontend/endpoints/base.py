"""What the worker asks of an endpoint: to prepare engine requests, and to render their output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from batchmill.jobs.endpoints.base import Request
from batchmill.worker.engine.request import Completion, EngineRequest, RequestFailed
from batchmill.worker.frontend.processing.labels.tree import LabelTree
from batchmill.worker.frontend.processing.prompts import Prompt, Tokenized
from batchmill.worker.frontend.processing.replies.parser import ReplyParser
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.tokenizing.encoder import Text
from batchmill.worker.tokenizing.tokenizer import Tokenizer

RequestT = TypeVar("RequestT", bound=Request)


class ServedModel(NamedTuple):
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer


@dataclass(frozen=True, slots=True)
class Prepared(Generic[RequestT]):
    """A request that is ready for the engine, with what is needed to render its answer."""

    request: RequestT
    prompts: list[Prompt]
    engine_requests: list[EngineRequest]
    reply: ReplyParser | None = None  # for a chat
    usual_tokens: int | None = None  # an output's likely length, if it may be far below its limit
    labels: LabelTree | None = None  # if the engine requests score the request's labels

    def expected_logprobs(self, engine_request: EngineRequest) -> int:
        limit = engine_request.max_tokens
        return engine_request.count_logprobs(min(limit, self.usual_tokens or limit))


class Draft(NamedTuple):
    """A request that lacks only the tokens of its `texts`. `finish` makes any that it is not given,
    and raises RequestFailed."""

    finish: Callable[[Tokenized], Prepared[Any]]
    texts: Sequence[Text] = ()
    choices: int = 1  # the engine requests that it will make
    logprobs: int = 0  # about the most that each of them could return


class EndpointHandler(ABC, Generic[RequestT]):
    """Serves one endpoint for one model."""

    url: ClassVar[str]

    def __init__(self, model: ServedModel) -> None:
        self._tokenizer = model.tokenizer

    @classmethod
    def serves(cls, model: ServedModel) -> bool:
        """Whether the model can answer this endpoint at all."""
        return model.config.generates

    @abstractmethod
    def prepare(self, request: RequestT, seed: int, today: date, job: str) -> Prepared[RequestT]:
        """`seed` serves if the request has none. Raises RequestFailed."""

    def draft(self, request: RequestT, seed: int, today: date, job: str) -> Draft:
        """`prepare` in two halves, so that many requests can be tokenized together in between."""
        return Draft(lambda _: self.prepare(request, seed, today, job))

    @abstractmethod
    def render(self, prepared: Prepared[RequestT], completions: list[Completion]) -> dict[str, Any]:
        """The answer's body, less `id`, `created`, `model` and `system_fingerprint`."""

    def tells_dates_apart(self, request: RequestT, one: date, other: date) -> bool:
        """Whether the answer may differ between two dates. Raises RequestFailed."""
        return True

    def notice(self, request: RequestT) -> str | None:
        """What the job's owner should hear about this request, in words that fit any such."""
        return None

    def explain(self, prepared: Prepared[RequestT], failure: RequestFailed) -> RequestFailed:
        """The engine's failure, in terms of the request's own fields."""
        return failure
