"""A request's place in the scheduler."""

from array import array
from dataclasses import dataclass, field
from functools import partial

from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.request import Completion, EngineRequest, FinishReason
from batchmill.worker.engine.sequence_table import SequenceTable

integers = partial(array, "i")  # packed, so that NumPy reads them as they are


@dataclass(eq=False, slots=True)
class Sequence:
    """Of its `tokens`, the first `computed` have keys and values in `blocks`.

    Each step narrows that gap. Prefill, decode, a cache hit and the return from pre-emption differ
    only in how wide it is. The step that closes it yields the next token.
    """

    key: int
    request: EngineRequest
    tokens: "array[int]"  # the prompt, then the output
    table: SequenceTable  # has the numbers that change with each step
    index: int = field(init=False)
    prompt_length: int = field(init=False)
    blocks: "array[int]" = field(default_factory=integers)
    pending_copy: tuple[int, int] | None = None  # a partly shared block, and its own copy of it
    window_blocks: "array[int]" = field(default_factory=integers)  # for a sliding window's layers
    window_start: int = 0  # it has freed those before this one
    window_copy: tuple[int, int] | None = None
    cached_tokens: int | None = None  # None until it has started
    started_with: int = 0  # how many tokens it had when it last started
    uses_prefix_cache: bool = True
    logprobs: TokenLogprobs = field(default_factory=TokenLogprobs)
    prompt_logprobs: TokenLogprobs = field(default_factory=TokenLogprobs)
    candidate_logprobs: list[float] = field(default_factory=list)
    pooled: bytes | None = None

    def __post_init__(self) -> None:
        table = self.table
        index = self.index = table.occupy(self)
        table.length[index] = table.prompt_length[index] = self.prompt_length = len(self.tokens)
        table.max_length[index] = self.prompt_length + self.request.max_tokens
        table.last_token[index] = self.tokens[-1]
        table.scores_prompt[index] = self.scores_prompt
        table.candidates_start[index] = self.candidates_start
        table.pools[index] = self.request.pooled

    @property
    def computed(self) -> int:
        return int(self.table.computed[self.index])

    @property
    def in_flight(self) -> int:
        return int(self.table.in_flight[self.index])

    @property
    def state_slots(self) -> list[int]:
        slots: list[int] = self.table.state_slots[self.index].tolist()
        return slots

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def own_prompt_tokens(self) -> int:
        """Those that it has computed so far, and did not take from the cache."""
        done = self.prompt_length if self.output_length else self.computed
        return max(done - (self.cached_tokens or 0), 0)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None

    @property
    def candidates_start(self) -> int:
        return self.prompt_length - len(self.request.candidates)

    def packed(self, start: int, end: int) -> bytes:
        """Some of its tokens, as the prefix cache keeps them."""
        return self.tokens[start:end].tobytes()

    def completion(self, reason: FinishReason) -> Completion:
        return Completion(
            self.tokens[self.prompt_length :].tolist(),
            reason,
            self.cached_tokens or 0,
            self.logprobs if self.request.logprobs is not None else None,
            self.prompt_logprobs if self.scores_prompt else None,
            candidate_logprobs=self.candidate_logprobs or None,
            pooled=self.pooled,
        )
