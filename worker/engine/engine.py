"""The engine's loop: generations in, one outcome out for each."""

import logging
import math

import torch

from batchmill.kernels.interface import BLOCK_TOKENS, NO_TOKEN
from batchmill.worker.engine.choice import Choice
from batchmill.worker.engine.executor import Executor, StepResult
from batchmill.worker.engine.grammar import Grammars
from batchmill.worker.engine.request import (
    Completion,
    FinishReason,
    Generation,
    Outcome,
    RequestFailed,
)
from batchmill.worker.engine.scheduler import Chunk, Scheduler
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.stops import StopStrings
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Engine:
    """Call `plan`, then `run`, while `busy`; `take_outcomes` has what ended meanwhile."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, config: ModelConfig, tokenizer: Tokenizer
    ) -> None:
        self.scheduler = scheduler
        self._executor = executor
        self._config = config
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer, config.vocab_size, config.eos_token_ids)
        self._sequences: dict[int, Sequence] = {}
        self._choices: dict[Sequence, Choice] = {}
        self._outcomes: list[tuple[int, Outcome]] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, key: int, generation: Generation) -> None:
        sequence = self._sequences[key] = Sequence(key, generation, list(generation.prompt))
        try:
            self._check_tokens(generation)
            self._check_fit(sequence)
            self._choices[sequence] = Choice(
                generation,
                StopStrings(self._tokenizer, generation) if generation.stop_strings else None,
                self._grammars.start(generation.grammar) if generation.grammar else None,
            )
        except RequestFailed as failure:
            self._end(sequence, failure)
        else:
            self.scheduler.add(sequence)

    def cancel(self, key: int) -> None:
        """Forget a generation. Harmless if it has ended."""
        if key in self._sequences:
            self._end(self._sequences[key], None)

    def take_outcomes(self) -> list[tuple[int, Outcome]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def generate(self, generations: list[Generation]) -> list[Outcome]:
        """Run generations to their end on an idle engine."""
        for key, generation in enumerate(generations):
            self.add(key, generation)
        while self.busy:
            self.run(self.plan())
        outcomes = dict(self.take_outcomes())
        return [outcomes[key] for key in range(len(generations))]

    def plan(self) -> list[Chunk]:
        return self.scheduler.schedule()

    def run(self, chunks: list[Chunk]) -> None:
        try:
            result = self._executor.launch(chunks, self._choices).read()
        except (MemoryError, torch.OutOfMemoryError):
            self._shrink_step(chunks)
            return
        for chunk in chunks:
            try:
                self._commit(chunk, result)
            except RequestFailed as failure:
                self._end(chunk.sequence, failure)

    def _commit(self, chunk: Chunk, result: StepResult) -> None:
        sequence = chunk.sequence
        pick = result.picks.get(sequence)
        scores = result.prompt_scores.get(sequence, ())
        if (pick and not pick.finite) or not all(math.isfinite(s.logprob) for s in scores):
            self._recover_from_non_finite(sequence)
            return
        sequence.prompt_scores += scores
        self.scheduler.advance(chunk)
        if pick is None:
            if sequence.computed == len(sequence.tokens):
                self._complete(sequence, "length")
            return
        if pick.token == NO_TOKEN:
            raise RequestFailed(
                "invalid_request",
                "No token is allowed next: min_tokens bans all that the output format permits. "
                "Lower min_tokens.",
                "min_tokens",
            )
        choice = self._choices[sequence]
        sequence.tokens.append(pick.token)
        if pick.score:
            choice.scores.append(pick.score)
        if reason := choice.accept(pick.token, pick.surprise):
            self._complete(sequence, reason)
        else:
            self._check_fit(sequence)

    def _recover_from_non_finite(self, sequence: Sequence) -> None:
        """The fault may have come with another's blocks, so try once more without them."""
        self.scheduler.distrust(sequence)
        if not sequence.trusts_cache:
            raise RequestFailed(
                "non_finite_logits",
                f"The model gave NaN or infinite logits after {sequence.output_length} output "
                "tokens, twice. Try --dtype float32, or another checkpoint.",
            )
        sequence.trusts_cache = False
        self.scheduler.remove(sequence)
        self.scheduler.add(sequence)

    def _shrink_step(self, chunks: list[Chunk]) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        if tokens > 1:
            self.scheduler.token_budget = tokens // 2
            log.warning("Out of memory on a step of %d tokens; steps are now half that.", tokens)
            return
        message = "The device ran out of memory on one token of this request. Use a larger worker."
        self._end(chunks[0].sequence, RequestFailed("out_of_memory", message))

    def _check_tokens(self, generation: Generation) -> None:
        """The frontend explains these mistakes; this keeps them from the kernels regardless."""
        config, prompt = self._config, generation.prompt
        ids = [*prompt, *generation.sampling.logit_bias, *generation.stop_token_ids]
        if not prompt or min(ids) < 0 or max(ids) >= config.vocab_size:
            message = f"A prompt needs a token, and token ids lie in 0 to {config.vocab_size - 1}."
            raise RequestFailed("invalid_request", message)
        if len(prompt) + max(generation.max_tokens - 1, 0) > config.context_length:
            message = f"The model's context holds {config.context_length} tokens."
            raise RequestFailed("context_length_exceeded", message)

    def _check_fit(self, sequence: Sequence) -> None:
        if not self.scheduler.fits(sequence):
            raise RequestFailed(
                "out_of_memory",
                f"The request needs room for {len(sequence.tokens)} tokens and the KV cache holds "
                f"{self.scheduler.pool.size * BLOCK_TOKENS}. Raise --kv-cache-mb.",
            )

    def _complete(self, sequence: Sequence, reason: FinishReason) -> None:
        generation = sequence.generation
        completion = Completion(
            sequence.tokens[sequence.prompt_length :],
            reason,
            sequence.cached_tokens or 0,
            self._choices[sequence].scores if generation.logprobs is not None else None,
            sequence.prompt_scores if sequence.scores_prompt else None,
        )
        self._end(sequence, completion)

    def _end(self, sequence: Sequence, outcome: Outcome | None) -> None:
        """The one way out, whatever the reason."""
        self.scheduler.remove(sequence)
        self._choices.pop(sequence, None)
        del self._sequences[sequence.key]
        if outcome is not None:
            self._outcomes.append((sequence.key, outcome))
