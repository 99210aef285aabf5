"""Runs a scheduled step on the model, in two launches. It changes no sequence.

`forward` needs nothing on the host from the step before, so it can start while that one runs.
`sample` does: penalties, grammars and Mirostat depend on the last token.
"""

from collections.abc import Callable
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.ops.sampler import LogprobsTensors
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.sampling.sampler import SampledSlab, SampledToken, Sampler, split_rows
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.sequence import Chunk, Sequence
from batchmill.worker.engine.transfer import fence, to_device


class ForwardOutput(NamedTuple):
    """`hidden` has a row for each sequence that samples a token, then the rows to score."""

    hidden: Tensor
    sampling: list[Sequence]
    scoring: list[Chunk]  # the positions whose next token is scored


class StepResult(NamedTuple):
    sampled: dict[Sequence, SampledToken]
    prompt_logprobs: dict[Sequence, TokenLogprobs | None]


class LaunchedStep(NamedTuple):
    """A step that the device may still be working on."""

    chunks: list[Chunk]
    sampling: list[Sequence]
    sampled: list[SampledSlab]
    scoring: list[Chunk]
    logprobs: LogprobsTensors | None
    ranks: Tensor | None  # of the scored tokens, if any sequence asks for them
    wait: Callable[[], None]

    def read(self) -> StepResult:
        self.wait()
        sampled = chain.from_iterable(slab.read() for slab in self.sampled)
        prompt_logprobs = {}
        if self.logprobs is not None:
            spans = [(end - start, s.request.prompt_logprobs) for s, start, end in self.scoring]
            scored = (chunk.sequence for chunk in self.scoring)
            prompt_logprobs = dict(zip(scored, split_rows(self.logprobs, spans), strict=True))
        if self.ranks is not None:
            spanned = self.ranks.split([end - start for _, start, end in self.scoring])
            for (sequence, _, _), ranks in zip(self.scoring, spanned, strict=True):
                if sequence.request.ranks_prompt and (scores := prompt_logprobs[sequence]):
                    scores.rank_words = ranks.numpy().tobytes()
        return StepResult(dict(zip(self.sampling, sampled, strict=True)), prompt_logprobs)


class Executor:
    def __init__(
        self, forward: Callable[[Tensor, HostBatch], Tensor], sampler: Sampler, device: torch.device
    ) -> None:
        self._forward = forward
        self._sampler = sampler
        self._device = device

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], unread: LaunchedStep | None) -> ForwardOutput:
        """A chunk may take one token more than its sequence has: the one that `unread` samples."""
        first_rows = list(accumulate((end - start for _, start, end in chunks), initial=0))
        tokens: list[int] = []
        placeholder_rows: dict[Sequence, int] = {}
        rows_to_sample: dict[Sequence, int] = {}
        scoring: list[Chunk] = []
        rows_to_score: list[int] = []
        for (sequence, start, end), row in zip(chunks, first_rows, strict=False):
            tokens += sequence.tokens[start:end] or [0]
            if sequence.has_placeholder:
                placeholder_rows[sequence] = row
            if end >= len(sequence.tokens) and sequence.request.max_tokens:
                rows_to_sample[sequence] = row + end - start - 1
            if sequence.scores_prompt and start < (stop := min(end, sequence.prompt_length - 1)):
                scoring.append(Chunk(sequence, start, stop))
                rows_to_score += range(row, row + stop - start)

        inputs = to_device(tokens, np.int32, self._device)
        if unread and placeholder_rows:
            self._feed_back(unread, placeholder_rows, inputs)
        batch = HostBatch.of(chunks, first_rows, [*rows_to_sample.values(), *rows_to_score])
        return ForwardOutput(self._forward(inputs, batch), list(rows_to_sample), scoring)

    @torch.inference_mode()
    def sample(
        self, forwarded: ForwardOutput, chunks: list[Chunk], states: dict[Sequence, SamplingState]
    ) -> LaunchedStep:
        """`chunks` and `states` leave out the sequences that have ended since `forward`."""
        hidden, candidates, scoring = forwarded
        rows = [row for row, sequence in enumerate(candidates) if sequence in states]
        rows.sort(key=lambda row: states[candidates[row]].needs_sampling)
        sampling = [candidates[row] for row in rows]
        sampled = self._sampler.sample(self._take(hidden, rows), [states[s] for s in sampling])
        logprobs = ranks = None
        if scoring:
            logprobs, ranks = self._score(hidden[len(candidates) :], scoring)
        wait = fence(self._device)
        return LaunchedStep(chunks, sampling, sampled, scoring, logprobs, ranks, wait)

    def _feed_back(self, unread: LaunchedStep, rows: dict[Sequence, int], inputs: Tensor) -> None:
        moves = [(place, rows[s]) for place, s in enumerate(unread.sampling) if s in rows]
        sources, targets = to_device(np.array(moves).T, np.int64, self._device)
        tokens = torch.cat([slab.on_device for slab in unread.sampled])
        # NO_TOKEN has no embedding. What is computed in its place is never read.
        inputs.index_copy_(0, targets, tokens.index_select(0, sources).clamp(min=0))

    def _take(self, hidden: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(len(rows))):
            return hidden[: len(rows)]
        return hidden.index_select(0, to_device(rows, np.int32, self._device))

    def _score(self, hidden: Tensor, scoring: list[Chunk]) -> tuple[LogprobsTensors, Tensor | None]:
        targets = [token for s, start, end in scoring for token in s.tokens[start + 1 : end + 1]]
        top = max(chunk.sequence.request.prompt_logprobs or 0 for chunk in scoring)
        with_ranks = any(chunk.sequence.request.ranks_prompt for chunk in scoring)
        return self._sampler.score(hidden, targets, top, with_ranks)
