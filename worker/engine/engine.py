"""The engine's loop: requests in, one outcome out for each."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from batchmill.kernels.interface import NO_TOKEN
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.executor import Executor, LaunchedStep, StepResult
from batchmill.worker.engine.request import EngineRequest, Outcome, RequestFailed
from batchmill.worker.engine.sampling.grammar import Grammars
from batchmill.worker.engine.sampling.reasoning import ReasoningTracker
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.sampling.stop_strings import StopStrings
from batchmill.worker.engine.scheduling.scheduler import Scheduler
from batchmill.worker.engine.sequence import Chunk, Sequence
from batchmill.worker.models.config import ModelInfo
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
        self._executor = executor
        self._overlap = overlap
        self._unread: LaunchedStep | None = None
        self._info = info
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer, info.vocab_size, info.eos_token_ids)
        self._sequences: dict[int, Sequence] = {}
        self._sampling_states: dict[Sequence, SamplingState] = {}
        self._outcomes: list[tuple[int, Outcome]] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, key: int, request: EngineRequest) -> None:
        sequence = self._sequences[key] = Sequence(key, request, list(request.prompt))
        try:
            self._check_tokens(request)
            self._check_fit(sequence)
            self._sampling_states[sequence] = SamplingState(
                request,
                StopStrings(self._tokenizer, request) if request.stop_strings else None,
                self._grammars.start(request.grammar) if request.grammar else None,
                ReasoningTracker(self._tokenizer, request.reasoning) if request.reasoning else None,
            )
        except RequestFailed as failure:
            self._end(sequence, failure)
        else:
            self.scheduler.add(sequence)

    def cancel(self, key: int) -> None:
        """Forget a request. Harmless if it has ended."""
        if key in self._sequences:
            self._end(self._sequences[key], None)

    def take_outcomes(self) -> list[tuple[int, Outcome]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def generate(self, requests: list[EngineRequest]) -> list[Outcome]:
        """Run requests to their end on an idle engine."""
        for key, request in enumerate(requests):
            self.add(key, request)
        while self.busy:
            self.run(self.plan())
        outcomes = dict(self.take_outcomes())
        return [outcomes[key] for key in range(len(requests))]

    def plan(self) -> list[Chunk]:
        return self.scheduler.schedule()

    def run(self, chunks: list[Chunk]) -> None:
        executor, forwarded = self._executor, None
        if chunks := self._still_running(chunks):
            forwarded = _unless_out_of_memory(lambda: executor.forward(chunks, self._unread))
        if self._unread:
            self._read()
            chunks = self._still_running(chunks)
        if chunks and forwarded:
            self._unread = _unless_out_of_memory(
                lambda: executor.sample(forwarded, chunks, self._sampling_states)
            )
        if self._unread and self._overlap:
            self.scheduler.launch(chunks)
        elif self._unread:
            self._read()
        elif chunks:
            self._shrink_step(chunks)

    def _still_running(self, chunks: list[Chunk]) -> list[Chunk]:
        running = self.scheduler.running
        return [chunk for chunk in chunks if chunk.sequence in running]

    def _read(self) -> None:
        assert self._unread is not None
        step, self._unread = self._unread, None
        result = step.read()
        for chunk in self._still_running(step.chunks):
            try:
                self._commit(chunk, result)
            except RequestFailed as failure:
                self._end(chunk.sequence, failure)

    def _commit(self, chunk: Chunk, result: StepResult) -> None:
        sequence = chunk.sequence
        sample = result.sampled.get(sequence)
        logprobs = result.prompt_logprobs.get(sequence)
        if (sample and not sample.finite) or (logprobs and not logprobs.is_finite):
            self._recover_from_non_finite(sequence)
            return
        if logprobs:
            sequence.prompt_logprobs.extend(logprobs)
        self.scheduler.advance(chunk)
        state = self._sampling_states[sequence]
        if sample is None:
            if sequence.computed == len(sequence.tokens):
                self._end(sequence, sequence.completion("length", state.logprobs))
            return
        if state.failure:
            raise state.failure
        if sample.token == NO_TOKEN:
            message = "No token is allowed next. Lower min_tokens, or simplify the format."
            raise RequestFailed("invalid_request", message, "min_tokens")
        sequence.tokens.append(sample.token)
        if sample.logprobs is not None:
            state.logprobs.extend(sample.logprobs)
        if reason := state.accept(sample.token, sample.surprise):
            self._end(sequence, sequence.completion(reason, state.logprobs))
        else:
            self._check_fit(sequence)

    def _recover_from_non_finite(self, sequence: Sequence) -> None:
        """The fault may have come from a cached prefix, so try once more without the cache."""
        self.scheduler.cache.invalidate(sequence)
        if not sequence.uses_prefix_cache:
            raise RequestFailed(
                "non_finite_logits",
                f"The model gave NaN or infinite logits after {sequence.output_length} output "
                "tokens, twice. Try --dtype float32, or another checkpoint.",
            )
        sequence.uses_prefix_cache = False
        self.scheduler.remove(sequence)
        self.scheduler.add(sequence)

    def _shrink_step(self, chunks: list[Chunk]) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        if tokens > 1:
            self.scheduler.step_limit = tokens // 2
            log.warning("Out of memory on a step of %d tokens; steps are now half that.", tokens)
            return
        message = "The device ran out of memory on one token of this request. Use a larger worker."
        self._end(chunks[0].sequence, RequestFailed("out_of_memory", message))
        self.scheduler.step_limit = math.inf  # the cause may have left with it

    def _check_tokens(self, request: EngineRequest) -> None:
        """The frontend explains these mistakes; this keeps them from the kernels regardless."""
        info, prompt = self._info, request.prompt
        ids = [*prompt, *request.sampling.logit_bias, *request.stop_token_ids]
        if not prompt or min(ids) < 0 or max(ids) >= info.vocab_size:
            message = f"A prompt needs a token, and token ids lie in 0 to {info.vocab_size - 1}."
            raise RequestFailed("invalid_request", message)
        if len(prompt) + max(request.max_tokens - 1, 0) > info.context_length:
            message = f"The model's context holds {info.context_length} tokens."
            raise RequestFailed("context_length_exceeded", message)

    def _check_fit(self, sequence: Sequence) -> None:
        if len(sequence.tokens) > (capacity := self.scheduler.cache.capacity):
            raise RequestFailed(
                "out_of_memory",
                f"The request needs room for {len(sequence.tokens)} tokens and the KV cache holds "
                f"{capacity}. Raise --kv-cache-mb, or use a larger worker.",
            )

    def _end(self, sequence: Sequence, outcome: Outcome | None) -> None:
        """Every request leaves the engine here, whatever ended it."""
        self.scheduler.remove(sequence)
        self._sampling_states.pop(sequence, None)
        del self._sequences[sequence.key]
        if outcome is not None:
            self._outcomes.append((sequence.key, outcome))


def _unless_out_of_memory(launch: Callable[[], T]) -> T | None:
    try:
        return launch()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
