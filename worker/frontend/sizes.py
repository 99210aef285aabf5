"""How large an answer may be. A record is written and read whole, so it must fit in memory."""

from batchmill.jobs.requests import ChatRequest, Request
from batchmill.jobs.requests.schema import MAX_LOGPROBS, too_many_logprobs
from batchmill.worker.engine.request import EngineRequest, RequestFailed

MAX_ANSWER_TOKENS = 1 << 24


def longest_choice(request: ChatRequest) -> int:
    """Where a chat that states no limit must stop, for its answer to stay within the limits."""
    width = request.logprobs_per_token
    return (MAX_LOGPROBS // width if width else MAX_ANSWER_TOKENS) // request.n


def check_answer_size(request: Request, engine_requests: list[EngineRequest]) -> None:
    logprobs = sum(each.count_logprobs(each.max_tokens) for each in engine_requests)
    if logprobs > MAX_LOGPROBS:
        param, reason = too_many_logprobs(request, logprobs)
        raise RequestFailed("invalid_request", f"'{param}' {reason}", param)
    tokens = sum(each.max_tokens for each in engine_requests)
    if not isinstance(request, ChatRequest) and (request.echo or request.return_token_ids):
        tokens += sum(len(each.prompt) for each in engine_requests)
    if tokens > MAX_ANSWER_TOKENS:
        raise RequestFailed(
            "invalid_request",
            f"The answer's choices could hold {tokens:,} tokens, and one line may have "
            f"{MAX_ANSWER_TOKENS:,}. Lower 'n' or 'max_tokens', or spread the prompts over lines.",
            "n",
        )
