"""A request that is ready for the engine, with what is needed to write its answer."""

from dataclasses import dataclass

from batchmill.jobs.requests import Request
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.frontend.tools import ToolUse

_USUAL_CHAT_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    text: str | None = None  # what `tokens` were made from, if that was a completion's whole text


@dataclass(frozen=True, slots=True)
class Prepared:
    request: Request
    prompts: list[Prompt]
    engine_requests: list[EngineRequest]  # `request.n` for each prompt in turn
    tool_use: ToolUse | None = None

    def expected_logprobs(self, engine_request: EngineRequest) -> int:
        """How many a choice is likely to have. A chat without a limit seldom fills the context."""
        request, tokens = self.request, engine_request.max_tokens
        if request.token_limit is None and not request.ignore_eos:
            tokens = min(tokens, max(request.min_tokens, _USUAL_CHAT_TOKENS))
        return engine_request.count_logprobs(tokens)
