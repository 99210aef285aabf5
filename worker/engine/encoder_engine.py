"""The engine's loop for an encoder. A request takes one step, whole, and keeps no cache."""

import logging
from itertools import chain

import numpy as np
import torch

from batchmill.kernels.ops.encoder import PackedSequences
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.request import Completion, EngineRequest, Outcome, RequestFailed
from batchmill.worker.layers.encoder import EncoderBatch, EncoderModel

Step = dict[int, EngineRequest]

log = logging.getLogger(__name__)


class EncoderEngine:
    """Call `plan`, then `run`, while `busy`; `take_outcomes` has what ended meanwhile."""

    awaits_bursts = False

    def __init__(self, model: EncoderModel, token_budget: int, max_sequences: int) -> None:
        self._model = model
        self._encoder = model.encoder
        self._token_budget = token_budget
        self._max_sequences = max_sequences
        self._waiting: dict[str, Step] = {}  # by job, each in the order of arrival
        self._served: dict[str, float] = {}  # the tokens of each of those jobs so far
        self._outcomes: list[tuple[int, Outcome]] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, key: int, request: EngineRequest) -> None:
        if failure := self._refusal(request):
            self._outcomes.append((key, failure))
            return
        if request.job not in self._waiting:  # a job that comes late is owed nothing for it
            self._served[request.job] = min(self._served.values(), default=0)
        self._waiting.setdefault(request.job, {})[key] = request

    def cancel(self, key: int) -> None:
        """Forget a request. Harmless if it has ended."""
        for job in [job for job, requests in self._waiting.items() if key in requests]:
            self._remove(key, job)

    def take_outcomes(self) -> list[tuple[int, Outcome]]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def computed(self) -> dict[int, tuple[int, int]]:
        """No request is ever partly computed between two steps."""
        return {}

    def plan(self) -> Step:
        """The job with the fewest tokens for its share goes next. A step is never empty."""
        step: Step = {}
        queues = {job: iter(requests.items()) for job, requests in self._waiting.items()}
        served, room = dict(self._served), self._token_budget
        while served and len(step) < self._max_sequences:
            job = min(served, key=served.__getitem__)
            if (entry := next(queues[job], None)) is None:
                del served[job]
                continue
            key, request = entry
            room -= len(request.prompt)
            if step and room < 0:
                break
            step[key] = request
            served[job] += _cost(request)
        return step

    def prompts_in(self, step: Step) -> list[int]:
        return list(step)

    @torch.inference_mode()
    def run(self, step: Step) -> None:
        try:
            rows = self._model.forward(self._pack(list(step.values()))).cpu().numpy()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._shrink(step)
            return
        for key, row, is_finite in zip(step, rows, np.isfinite(rows).all(1), strict=True):
            answer = Completion([], "length", pooled=row.tobytes())
            self._end(key, step[key], answer if is_finite else _not_finite())

    def _pack(self, requests: list[EngineRequest]) -> EncoderBatch:
        encoder, device = self._encoder, self._model.token_table.device
        lengths = [len(request.prompt) for request in requests]
        prompts = chain.from_iterable(request.prompt for request in requests)
        tokens = np.fromiter(prompts, np.int64, sum(lengths))
        firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        places = indices = np.arange(len(tokens)) - firsts
        if encoder.padding_id is not None:
            counts = tokens != encoder.padding_id
            before = counts.cumsum() - counts
            places = encoder.padding_id + (before - before[firsts] + 1) * counts
        if encoder.token_types > 1:
            seconds = [
                len(r.prompt) if r.second_segment is None else r.second_segment for r in requests
            ]
            places = places + encoder.positions * (indices >= np.repeat(seconds, lengths))
        on_device = (torch.from_numpy(column).to(device) for column in (tokens, places))
        return EncoderBatch(next(on_device), next(on_device), PackedSequences.of(lengths, device))

    def _refusal(self, request: EngineRequest) -> RequestFailed | None:
        """The frontend explains these mistakes; this keeps them from the kernels regardless."""
        encoder, prompt = self._encoder, request.prompt
        if not request.pooled:
            return RequestFailed("invalid_request", "This model is an encoder: it writes no text.")
        if not prompt or min(prompt) < 0 or max(prompt) >= encoder.vocab_size:
            message = f"A text needs a token, and token ids lie in 0 to {encoder.vocab_size - 1}."
            return RequestFailed("invalid_request", message)
        if len(prompt) > encoder.context_length:
            message = f"The model's context holds {encoder.context_length} tokens."
            return RequestFailed("context_length_exceeded", message)
        return None

    def _shrink(self, step: Step) -> None:
        if len(step) > 1:
            tokens = sum(len(request.prompt) for request in step.values())
            self._token_budget = tokens // 2
            log.warning("Out of memory on a step of %d tokens; steps are now half that.", tokens)
            return
        ((key, request),) = step.items()
        message = "The device ran out of memory on this text alone. Use a larger worker."
        self._end(key, request, RequestFailed("out_of_memory", message))

    def _end(self, key: int, request: EngineRequest, outcome: Outcome) -> None:
        self._served[request.job] += _cost(request)
        self._remove(key, request.job)
        self._outcomes.append((key, outcome))

    def _remove(self, key: int, job: str) -> None:
        del self._waiting[job][key]
        if not self._waiting[job]:
            del self._waiting[job], self._served[job]


def _cost(request: EngineRequest) -> float:
    return len(request.prompt) / request.share


def _not_finite() -> RequestFailed:
    message = "The model gave NaN or infinity. Try --dtype float32, or another checkpoint."
    return RequestFailed("non_finite_logits", message)
