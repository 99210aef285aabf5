"""Constrained output: which tokens a grammar allows next, by llguidance."""

import os
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchmill.kernels.host import usable_cores
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.deep_stack import on_deep_stack
from batchmill.worker.tokenizing.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_MOST_THREADS = 32
_STACK_BYTES = 8 << 20  # as the main thread has


class Constraint:
    """One generation's place in its grammar. It depends on the output alone, so it outlives a
    pre-emption."""

    def __init__(self, matcher: "LLMatcher", logits: int, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size  # the bits of its masks: `logits` or more
        self._start = matcher  # shared, and never advanced
        self._matcher = matcher.deep_copy()
        self._has_moved = False
        self._logits = logits
        self.check()

    @property
    def finished(self) -> bool:
        """Whether the output is complete, and nothing can follow it."""
        return self._matcher.is_stopped()

    def allowed(self) -> Tensor:
        """bool [logits], on the CPU. The end-of-sequence ids are in once the output may end."""
        mask = bytearray(self._matcher.compute_logit_bias())
        self.check()
        return torch.frombuffer(mask, dtype=torch.uint8)[: self._logits].bool()

    def advance(self, token: int) -> None:
        self._has_moved = True
        self._matcher.consume_token(token)
        self.check()

    def try_advance(self, token: int) -> bool:
        """Advance if the grammar allows the token, and say whether it does."""
        if is_allowed := bool(self.allowed()[token]):
            self.advance(token)
        return is_allowed

    def restart(self) -> None:
        if self._has_moved:
            self._matcher, self._has_moved = self._start.deep_copy(), False

    def check(self) -> None:
        if self._matcher.is_error():  # it never raises, and never recovers
            cause = self._matcher.get_error().strip().partition("\n")[0][:300]
            if cause == "NoExtensionBias":
                cause = "no text can satisfy it"
            reason = f"The answer's format cannot be enforced: {cause}. Simplify it."
            raise RequestFailed("invalid_request", reason, "response_format")


def fill_masks(constraints: list[tuple[Constraint, int]], masks: NDArray[np.int32]) -> None:
    """Write what each constraint allows into its row of `masks`. `check` each one afterwards."""
    if not constraints:
        return
    from llguidance.numpy import fill_next_token_bitmask_par

    matchers = [(constraint._matcher, row) for constraint, row in constraints]
    fill_next_token_bitmask_par(_threads(), matchers, masks)


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    os.environ.setdefault("RUST_MIN_STACK", str(_STACK_BYTES))
    return LLExecutor(min(usable_cores(), _MOST_THREADS))


class Grammars:
    """Starts constraints for one model. Nothing is built until a request needs one."""

    def __init__(self, tokenizer: Tokenizer, logits: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._logits = logits
        self._end_ids = sorted(end for end in tokenizer.end_ids(eos_token_ids) if end < logits)
        self._compiled = lru_cache(maxsize=16)(self._compile)  # a job's lines share few grammars

    def start(self, grammar: str) -> Constraint:
        return Constraint(self._compiled(grammar), self._logits, self._vocabulary.vocab_size)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # Fixed text is tokenized ahead, and a tag such as <think> would come out as an added
        # token, which matches no text.
        if self._tokenizer.spells_added_token(grammar.replace("\\", "")):
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        vocabulary, limits = self._vocabulary, LLParserLimits(verbose_errors=False)
        return on_deep_stack(lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=limits))

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = max(self._logits, self._tokenizer.size)
        try:
            return LLTokenizer(self._tokenizer.to_json(), size, self._end_ids or None)
        except ValueError as error:
            reason = f"This model's tokenizer does not allow constrained output: {error}."
            raise RequestFailed("unsupported_parameter", reason, "response_format") from None
