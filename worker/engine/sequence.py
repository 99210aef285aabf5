"""A request's place in the scheduler, and the part of it that one step computes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.request import Completion, EngineRequest, FinishReason


@dataclass(eq=False, slots=True)
class Sequence:
    """Of its `tokens`, the first `computed` have keys and values in `blocks`.

    Each step narrows that gap. Prefill, decode, a cache hit and the return from pre-emption differ
    only in how wide it is. The step that closes it yields the next token.
    """

    key: int
    request: EngineRequest
    tokens: list[int]  # the prompt, then the output
    computed: int = 0
    in_flight: int = 0  # further tokens, in a step that is launched but not yet read
    has_placeholder: bool = False  # that step samples a token, which the next one may compute
    blocks: list[int] = field(default_factory=list)
    pending_copy: tuple[int, int] | None = None  # a partly shared block, and its own copy of it
    window_blocks: list[int] = field(default_factory=list)  # for layers with a sliding window
    window_start: int = 0  # it has freed those before this one
    window_copy: tuple[int, int] | None = None
    room: int = 0  # tokens for which it is known to have blocks of both kinds
    state_slots: tuple[int, int] = (0, 0)  # of recurrent state: to read, and to write
    cached_tokens: int | None = None  # None until it has started
    started_with: int = 0  # how many tokens it had when it last started
    uses_prefix_cache: bool = True
    prompt_logprobs: TokenLogprobs = field(default_factory=TokenLogprobs)

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None

    def completion(self, reason: FinishReason, logprobs: TokenLogprobs) -> Completion:
        return Completion(
            self.tokens[self.prompt_length :],
            reason,
            self.cached_tokens or 0,
            logprobs if self.request.logprobs is not None else None,
            self.prompt_logprobs if self.scores_prompt else None,
        )


class Chunk(NamedTuple):
    """A step computes the tokens from `start` up to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
