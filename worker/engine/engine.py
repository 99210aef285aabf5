"""The engine's loop: requests in, one outcome out for each."""

import logging
import math
import struct
from array import array
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.executor import Executor, LaunchedStep, StepResult
from batchmill.worker.engine.kv_cache.manager import CacheManager
from batchmill.worker.engine.request import Completion, EngineRequest, Outcome, RequestFailed
from batchmill.worker.engine.sampling.grammar import Grammars
from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.engine.sampling.state import SamplingState, needs_state
from batchmill.worker.engine.sampling.stop_strings import StopStrings
from batchmill.worker.engine.sampling.table import SamplingTable
from batchmill.worker.engine.scheduling.scheduler import Scheduler
from batchmill.worker.engine.sequence import Sequence, integers
from batchmill.worker.models.config import ModelInfo
from batchmill.worker.models.pooling import HOW_TO_EMBED
from batchmill.worker.tokenizing.tokenizer import Tokenizer

T = TypeVar("T")

log = logging.getLogger(__name__)


class Engine:
    """Call `plan`, then `run`, while `busy`; `take_outcomes` has what ended meanwhile.

    With `overlap`, `run` leaves its step to the device, and the next `run` reads it once its own
    forward pass is queued behind. So the device never waits for the host.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        info: ModelInfo,
        tokenizer: Tokenizer,
        overlap: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.overlaps = overlap
        self._unread: LaunchedStep | None = None
        self._info = info
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer, info.vocab_size, info.eos_token_ids)
        self._sequences: dict[int, Sequence] = {}
        self._sampling = SamplingTable()
        self._outcomes: list[tuple[int, Outcome]] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def generates(self) -> bool:
        return self._info.generates

    @property
    def awaits_bursts(self) -> bool:
        """A prompt that started alone would pass its forks, and take no snapshots for the rest."""
        return bool(self.scheduler.cache.slots)

    def with_executor(self, executor: Executor, cache: CacheManager) -> "Engine":
        """A new engine with the same limits and no overlap, for `batchmill estimate`."""
        scheduler = Scheduler(cache, self.scheduler.token_budget, self.scheduler.max_sequences)
        return Engine(scheduler, executor, self._info, self._tokenizer)

    def add(self, key: int, request: EngineRequest) -> None:
        try:
            tokens = self._checked_prompt(request)
            state = self._sampling_state(request) if needs_state(request) else None
        except RequestFailed as failure:
            self._outcomes.append((key, failure))
            return
        sequence = self._sequences[key] = Sequence(key, request, tokens, self.scheduler.table)
        self._sampling.add(sequence.index, request, state)
        self.scheduler.add(sequence)

    def cancel(self, key: int) -> None:
        """Forget a request. Harmless if it has ended."""
        if key in self._sequences:
            self._end(self._sequences[key], None)

    def take_outcomes(self) -> list[tuple[int, Outcome]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def computed(self) -> dict[int, tuple[int, int]]:
        """The prompt tokens that each running request has computed itself, and its output's."""
        return {
            sequence.key: (sequence.own_prompt_tokens, sequence.output_length)
            for sequence in self.scheduler.running
        }

    def generate(self, requests: list[EngineRequest]) -> list[Outcome]:
        """Run requests to their end on an idle engine."""
        for key, request in enumerate(requests):
            self.add(key, request)
        while self.busy:
            self.run(self.plan())
        outcomes = dict(self.take_outcomes())
        return [outcomes[key] for key in range(len(requests))]

    def plan(self) -> Chunks:
        return self.scheduler.schedule()

    def prompts_in(self, chunks: Chunks) -> list[int]:
        return [sequence.key for sequence in chunks[chunks.is_in_prompt].sequences]

    def run(self, chunks: Chunks) -> None:
        executor, forwarded = self.executor, None
        if chunks := chunks.still_running():
            forwarded = _unless_out_of_memory(lambda: executor.forward(chunks, self._unread))
        if self._unread:
            self._read()
            chunks = chunks.still_running()
        if chunks and forwarded:
            self._unread = _unless_out_of_memory(
                lambda: executor.sample(forwarded, chunks, self._sampling)
            )
        if self._unread:
            self.scheduler.launch(chunks)
            if not self.overlaps:
                self._read()
        elif chunks:
            self._shrink_step(chunks)

    def _read(self) -> None:
        assert self._unread is not None
        step, self._unread = self._unread, None
        result = step.read()
        faulty = result.sampling[~result.sampled.is_finite].sequences
        faulty += [sequence for sequence, scores in result.prompt_logprobs if not scores.is_finite]
        faulty += [s for s, scores in result.candidate_logprobs if not math.isfinite(sum(scores))]
        faulty += [sequence for sequence, row in result.pooled if not np.isfinite(row).all()]
        for sequence in dict.fromkeys(faulty):
            self._recover_from_non_finite(sequence)

        running = self.scheduler.running
        for sequence, logprobs in result.prompt_logprobs:
            if sequence in running:
                sequence.prompt_logprobs.extend(logprobs)
        for sequence, logprobs in result.logprobs:
            if sequence in running:
                sequence.logprobs.extend(logprobs)
        for sequence, scores in result.candidate_logprobs:
            if sequence in running:
                sequence.candidate_logprobs += scores
        for sequence, row in result.pooled:
            sequence.pooled = row.tobytes()
        chunks = step.chunks.still_running()
        self.scheduler.advance(chunks)
        wants_no_token = chunks.ends == chunks.table.max_length[chunks.indices]
        for sequence in chunks[wants_no_token].sequences:
            self._end(sequence, sequence.completion("length"))
        self._accept_tokens(result)

    def _accept_tokens(self, result: StepResult) -> None:
        """A stop on the last allowed token counts as a stop."""
        table, is_running = self.scheduler.table, result.sampling.is_running
        indices, tokens = result.sampling.indices[is_running], result.sampled.tokens[is_running]
        table.append_tokens(indices, tokens)
        endings = self._sampling.accept(indices, tokens, result.sampled.surprises[is_running])
        lengths, capacity = table.length[indices], self.scheduler.cache.capacity
        for index in indices[lengths == table.max_length[indices]].tolist():
            endings.setdefault(index, "length")
        for index in indices[lengths > capacity].tolist():
            endings.setdefault(index, _no_room(table.length[index], capacity))
        for index, ending in endings.items():
            sequence = table.sequences[index]
            self._end(sequence, sequence.completion(ending) if isinstance(ending, str) else ending)

    def _recover_from_non_finite(self, sequence: Sequence) -> None:
        """The fault may have come from a cached prefix, so try once more without the cache."""
        self.scheduler.cache.invalidate(sequence)
        if not sequence.uses_prefix_cache:
            message = (
                f"The model gave NaN or infinite logits after {sequence.output_length} output "
                "tokens, twice. Try --dtype float32, or another checkpoint."
            )
            self._end(sequence, RequestFailed("non_finite_logits", message))
            return
        sequence.uses_prefix_cache = False
        self.scheduler.remove(sequence)
        self.scheduler.add(sequence)

    def _shrink_step(self, chunks: Chunks) -> None:
        tokens = int((chunks.ends - chunks.starts).sum())
        if tokens > 1:
            self.scheduler.step_limit = tokens // 2
            log.warning("Out of memory on a step of %d tokens; steps are now half that.", tokens)
            return
        message = "The device ran out of memory on one token of this request. Use a larger worker."
        self._end(chunks.sequences[0], RequestFailed("out_of_memory", message))
        self.scheduler.step_limit = math.inf  # the cause may have left with it

    def _checked_prompt(self, request: EngineRequest) -> "array[int]":
        """The frontend explains these mistakes; this keeps them from the kernels regardless."""
        info, prompt = self._info, request.prompt
        others = [*request.sampling.logit_bias, *request.stop_token_ids]
        others += [token for tokens in request.candidates for token in tokens]
        needs_logits = request.max_tokens or request.candidates or request.prompt_scoring
        if request.pooled and (needs_logits or not info.pools):
            raise RequestFailed("invalid_request", "This request cannot be pooled.")
        if not request.pooled and not info.generates:  # only the weights may show it
            message = f"This model was saved without a head, so it writes no text. {HOW_TO_EMBED}"
            raise RequestFailed("invalid_request", message, "model")
        try:
            packed = struct.pack(f"{len(prompt)}i", *prompt)
        except struct.error:  # an id takes more than 32 bits
            packed = b""
        if (
            not packed
            or np.frombuffer(packed, np.uint32).max() >= info.vocab_size  # as a negative one is
            or (others and (min(others) < 0 or max(others) >= info.vocab_size))
        ):
            message = f"A prompt needs a token, and token ids lie in 0 to {info.vocab_size - 1}."
            raise RequestFailed("invalid_request", message)
        if len(request.candidates) > len(prompt) or not all(request.candidates):
            raise RequestFailed("invalid_request", "The candidates do not fit the prompt.")
        if len(prompt) + max(request.max_tokens - 1, 0) > info.context_length:
            message = f"The model's context holds {info.context_length} tokens."
            raise RequestFailed("context_length_exceeded", message)
        if len(prompt) > (capacity := self.scheduler.cache.capacity):
            raise _no_room(len(prompt), capacity)
        return integers(packed)

    def _sampling_state(self, request: EngineRequest) -> SamplingState:
        return SamplingState(
            request,
            StopStrings(self._tokenizer, request) if request.stop_strings else None,
            self._grammars.start(request.grammar) if request.grammar else None,
            ReasoningTracker(self._tokenizer, request.reasoning) if request.reasoning else None,
        )

    def _end(self, sequence: Sequence, outcome: Outcome | None) -> None:
        """Every request that was taken in leaves the engine here, whatever ended it."""
        self.scheduler.remove(sequence, is_answered=isinstance(outcome, Completion))
        self._sampling.remove(sequence.index)
        self.scheduler.table.vacate(sequence.index)
        del self._sequences[sequence.key]
        if outcome is not None:
            self._outcomes.append((sequence.key, outcome))


def _no_room(tokens: int, capacity: int) -> RequestFailed:
    return RequestFailed(
        "out_of_memory",
        f"The request needs room for {tokens} tokens and the KV cache holds {capacity}. "
        "Raise --kv-cache-mb, or use a larger worker.",
    )


def _unless_out_of_memory(launch: Callable[[], T]) -> T | None:
    try:
        return launch()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
