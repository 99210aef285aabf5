"""The rules by which the engine follows one request's reasoning."""

from functools import lru_cache

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.worker.engine.request import ReasoningRules
from batchmill.worker.engine.sampling.reasoning import mark_of
from batchmill.worker.frontend.processing.replies.syntaxes import ReasoningSyntax
from batchmill.worker.tokenizing.tokenizer import Tokenizer


class ReasoningPlanner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mark = lru_cache(maxsize=None)(lambda text: mark_of(tokenizer, text))
        encoded = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", "\n\n"))
        self._line_breaks = frozenset(
            token
            for tokens in encoded
            for token in tokens
            if tokenizer.token_bytes[token] in (b"\n", b"\n\n")
        )

    def rules(
        self, request: ChatRequest, syntax: ReasoningSyntax | None, prompt: str
    ) -> ReasoningRules | None:
        """None if the whole reply is the answer."""
        is_bound_at_once = request.answer_format and not request.separate_reasoning
        if syntax is None or is_bound_at_once or request.token_limit == 0:
            return None
        starts_open = _is_open(request, syntax, prompt.rstrip())
        if starts_open is None:
            return None
        return ReasoningRules(
            self._mark(syntax.opener),
            self._mark(syntax.closer),
            self._mark(syntax.header) if syntax.header else None,
            self._line_breaks,
            starts_open,
            # Not every template can switch thinking off.
            budget=0 if request.reasoning_effort == "none" else request.thinking_token_budget,
            is_searched=not request.separate_reasoning,
        )


def start_of_answer(request: ChatRequest, syntax: ReasoningSyntax | None, prompt: str) -> str:
    """What must follow a prompt for the answer itself to come next, with no more reasoning."""
    if syntax is None or (is_open := _is_open(request, syntax, prompt.rstrip())) is None:
        return ""
    if not is_open or syntax.header:
        return syntax.closer * is_open + syntax.header
    is_on_own_line = syntax.closer == "</think>" and prompt.endswith("\n")
    return f"\n{syntax.closer}\n\n" if is_on_own_line else syntax.closer


def _is_open(request: ChatRequest, syntax: ReasoningSyntax, prompt: str) -> bool | None:
    """Whether the prompt ends within reasoning; None if it ends after it. Only the last turn
    counts, as any message may mention a tag."""
    last = request.messages[-1]
    begun = (last.content or "").strip() if request.continue_final_message else ""
    if begun:
        opened, closed = begun.rfind(syntax.opener), begun.rfind(syntax.closer)
        follows_opener = prompt.removesuffix(begun).rstrip().endswith(syntax.opener)
        is_open = opened > closed or (closed < 0 and follows_opener)
        return True if is_open and last.role == "assistant" else None
    if prompt.endswith(syntax.opener):
        return True
    # Harmony's closer is also how every turn starts.
    return None if prompt.endswith(syntax.header or syntax.closer) else False
