"""What goes into the engine and what comes out. Plain data: it crosses a socket, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from batchmill.worker.engine.logprobs import TokenLogprobs


class _PickledFast:
    """A frozen dataclass's own way takes several times as long, at both ends of the socket."""

    __slots__: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), attrgetter(*self.__slots__)(self)


@dataclass(frozen=True, slots=True)
class Mirostat:
    """Mirostat v2: aim at `tau` bits of surprise a token, with learning rate `eta`."""

    tau: float
    eta: float


@dataclass(frozen=True, slots=True)
class SamplingParams(_PickledFast):
    """How to choose each token. The steps apply in the order of the fields."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 1.0  # below 1e-5: greedy
    min_p: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    mirostat: Mirostat | None = None
    seed: int = 0  # any integer; taken modulo 2**64


@dataclass(frozen=True, slots=True)
class Mark:
    """A piece of a reply's markup: the bytes that are looked for, and the tokens that write it."""

    text: bytes
    tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ReasoningRules:
    """How a model sets its reasoning apart. Grammars and stop strings bind what follows it."""

    opener: Mark
    closer: Mark
    header: Mark | None = None  # may start the answer, and is no part of it
    line_breaks: frozenset[int] = frozenset()  # tokens that may follow the closer
    starts_open: bool = False  # the prompt has opened it
    budget: int | None = None  # after so many tokens of it, the closer is forced
    is_searched: bool = False  # for stop strings, as the answer is


@dataclass(frozen=True, slots=True)
class EngineRequest(_PickledFast):
    """One choice of one prompt. A request with several choices or prompts makes several."""

    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    sampling: SamplingParams = field(default_factory=SamplingParams)
    min_tokens: int = 0  # until then stop tokens are banned and stop strings are not heeded
    stop_token_ids: frozenset[int] = frozenset()  # the end-of-sequence ids too, if they count
    stop_strings: tuple[str, ...] = ()
    grammar: str | None = None  # a grammar, in llguidance's Lark, that the output must follow
    logprobs: int | None = None  # score each output token, with this many alternatives
    prompt_logprobs: int | None = None  # the same for each prompt token
    job: str = ""
    share: float = 1  # jobs get the engine in proportion to this
    reasoning: ReasoningRules | None = None
    ranks_prompt: bool = False  # with `prompt_logprobs`: also rank each token among all
    # For each of the prompt's last positions, the tokens to score as the next one.
    candidates: tuple[tuple[int, ...], ...] = ()
    pooled: bool = False  # with `max_tokens=0`: return the prompt's vector, or its score's logits
    second_segment: int | None = None  # the index in `prompt` where token type 1 starts

    @property
    def can_stop(self) -> bool:
        """Whether the answer may end before `max_tokens`."""
        return bool(self.stop_token_ids or self.stop_strings or self.grammar)

    @property
    def prompt_scoring(self) -> tuple[int, bool] | None:
        """Prompts share their scores only if they are scored in the same way."""
        return None if self.prompt_logprobs is None else (self.prompt_logprobs, self.ranks_prompt)

    def count_logprobs(self, output_tokens: int) -> int:
        """How many logprobs an output of this length returns, alternatives included."""
        count = sum(map(len, self.candidates))
        if self.logprobs is not None:
            count += output_tokens * (1 + self.logprobs)
        if self.prompt_logprobs is not None:
            count += len(self.prompt) * (1 + self.prompt_logprobs)
        return count


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Completion(_PickledFast):
    """A finished request. `tokens` includes the token that stopped it, if one did."""

    tokens: list[int]
    finish_reason: FinishReason
    cached_tokens: int = 0
    logprobs: TokenLogprobs | None = None  # one for each of `tokens`
    prompt_logprobs: TokenLogprobs | None = None  # one for each prompt token but the first
    candidate_logprobs: list[float] | None = None  # one for each candidate, position by position
    pooled: bytes | None = None  # little-endian float32: a vector, not normalized, or logits


@dataclass(eq=False)
class RequestFailed(Exception):
    """A request cannot be answered. `code` is one of the public error codes."""

    code: str
    message: str
    param: str | None = None

    def __str__(self) -> str:
        return self.message


Outcome = Completion | RequestFailed
