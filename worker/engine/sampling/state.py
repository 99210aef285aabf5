"""One request's output so far: what steers its next token, and whether its text is complete."""

import math
from dataclasses import dataclass

from batchmill.worker.engine.request import EngineRequest, RequestFailed
from batchmill.worker.engine.sampling.adjustments import Adjustments, has_adjustments
from batchmill.worker.engine.sampling.grammar import Constraint
from batchmill.worker.engine.sampling.reasoning import Part, ReasoningTracker
from batchmill.worker.engine.sampling.stop_strings import StopStrings


@dataclass(eq=False, slots=True)
class SamplingState:
    request: EngineRequest
    stops: StopStrings | None = None
    constraint: Constraint | None = None
    reasoning: ReasoningTracker | None = None
    length: int = 0
    adjustments: Adjustments | None = None  # only under a bias or a penalty
    max_surprise: float = math.inf  # Mirostat's μ
    failure: RequestFailed | None = None  # of its grammar, in the middle of a step
    left_grammar: bool = False  # for the start of the reasoning's opener

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self.adjustments = Adjustments.of(self.request)
        if sampling.mirostat:
            self.max_surprise = 2 * sampling.mirostat.tau

    @property
    def banned(self) -> frozenset[int]:
        request, reasoning = self.request, self.reasoning
        banned = request.stop_token_ids if self.length < request.min_tokens else frozenset()
        if reasoning is None or request.reasoning is None or reasoning.is_answering:
            return banned
        if reasoning.is_thinking and self.constraint:  # the answer is still owed
            return banned | request.stop_token_ids.difference(request.reasoning.closer.tokens)
        return banned if (opener := reasoning.banned) is None else banned | {opener}

    @property
    def forced(self) -> int | None:
        """The only token that may come next, if the reasoning's markup dictates one."""
        if self.reasoning is None:
            return None
        return self.reasoning.next_of_opener if self.left_grammar else self.reasoning.forced

    @property
    def asides(self) -> list[int]:
        """Tokens that pass the grammar's mask if the model likes one best of all. A model that
        would not reason is then not driven to it for want of other tokens."""
        return self.reasoning.asides if self.reasoning else []

    @property
    def edits_logits(self) -> bool:
        return bool(self.adjustments or self.constraint or self.banned) or self.forced is not None

    def accept(self, token: int, surprise: float) -> bool:
        """Take the next token, and say whether it completes the grammar or a stop string."""
        self.length += 1
        if self.adjustments:
            self.adjustments.add(token)
        if mirostat := self.request.sampling.mirostat:
            self.max_surprise -= mirostat.eta * (surprise - mirostat.tau)
        part = self.reasoning.accept(token) if self.reasoning else Part.ANSWER
        return self._completes_grammar(token, part) or self._completes_stop(token, part)

    def _completes_grammar(self, token: int, part: Part) -> bool:
        if self.constraint is None:
            return False
        if part is Part.REASONING:
            self.constraint.restart()
            self.left_grammar = False
            return False
        if self.reasoning is None or self.reasoning.is_answering:
            self.constraint.advance(token)
        elif self.left_grammar or not self.constraint.try_advance(token):
            self.left_grammar = True
            return False
        return self.constraint.finished

    def _completes_stop(self, token: int, part: Part) -> bool:
        if self.stops is None:
            return False
        rules = self.request.reasoning
        is_aside = self.left_grammar or (self.reasoning and self.reasoning.is_blank)
        if (part is Part.ANSWER and not is_aside) or (rules and rules.is_searched):
            return self.stops.hit(token)
        self.stops.skip()
        return False


def needs_state(request: EngineRequest) -> bool:
    """Whether Python must follow each of its tokens. For the rest, the sampling table is enough."""
    sampling = request.sampling
    return bool(
        request.stop_strings
        or request.grammar
        or request.reasoning
        or (request.min_tokens and request.stop_token_ids)
        or sampling.mirostat
        or has_adjustments(sampling)
    )
