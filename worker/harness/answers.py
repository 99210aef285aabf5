"""What the harness grades of a reply: its answer, without the reasoning before it."""

from dataclasses import replace

from lm_eval.models.utils import postprocess_generated_text

from batchmill.jobs.endpoints.chat import ChatRequest
from batchmill.jobs.errors import UsageError
from batchmill.worker.engine.request import EngineRequest
from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.frontend.processing.replies.parser import ReplyParser
from batchmill.worker.frontend.processing.replies.reasoning import ReasoningPlanner
from batchmill.worker.frontend.processing.replies.syntaxes import syntax_of
from batchmill.worker.tokenizing.tokenizer import Tokenizer


class AnswerReader:
    """Reasoning is known by the model's own syntax, unless `think_end_token` says where it ends."""

    def __init__(self, tokenizer: Tokenizer, template: str, think_end_token: str | None) -> None:
        self._tokenizer = tokenizer
        self._syntax = syntax_of(template, tokenizer).reasoning
        self._planner = ReasoningPlanner(tokenizer)
        self._plain_chat = ChatRequest.model_validate(ChatRequest.minimal_body)
        self._end_text = think_end_token
        self._end_id = None
        if think_end_token and think_end_token.isdecimal():
            self._end_text, self._end_id = None, int(think_end_token)
            if self._end_id >= tokenizer.size:
                reason = f"the model's token ids end at {tokenizer.size - 1}"
                raise UsageError(f"--model_args: think_end_token: {reason}.")
        elif think_end_token and tokenizer.added_id(think_end_token) in tokenizer.special_ids:
            self._end_text, self._end_id = None, tokenizer.added_id(think_end_token)  # has no text

    def for_engine(self, request: EngineRequest, context: str) -> EngineRequest:
        """A task's stop strings, such as a blank line, must not end the reasoning."""
        stops = () if self._has_end_token else request.stop_strings
        rules = self._planner.rules(self._plain_chat, self._syntax, context)
        return replace(request, stop_strings=stops, reasoning=rules)

    def answer(self, request: EngineRequest, tokens: list[int], until: list[str]) -> str:
        """A reply that ends while the model is thinking has none."""
        tracker = None
        if request.reasoning:
            tracker = ReasoningTracker(self._tokenizer, request.reasoning)
            tracker.replay(tokens)
        text = self._tokenizer.decode(tokens)
        if self._end_id is not None and self._end_id in tokens:
            start = len(tokens) - tokens[::-1].index(self._end_id)
            text = self._tokenizer.decode(tokens[start:]).lstrip()
        elif self._end_text and self._end_text in text:
            text = text.rpartition(self._end_text)[2].lstrip()
        elif tracker and (tracker.has_thought or tracker.answer_start):
            text = self._after_reasoning(tokens, tracker)
        elif self._has_end_token:
            text = text.lstrip()  # as `hf` does
        return str(postprocess_generated_text(text, until, None))

    @property
    def _has_end_token(self) -> bool:
        return bool(self._end_text) or self._end_id is not None

    def _after_reasoning(self, tokens: list[int], tracker: ReasoningTracker) -> str:
        pieces = [self._tokenizer.visible_bytes[token] for token in tokens]
        parser = ReplyParser(self._syntax, None, is_formatted=False, needs_header=False)
        return parser.parse(pieces, tracker).content or ""
