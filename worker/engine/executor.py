"""Runs a scheduled step on the model, in two launches. It changes no sequence.

`forward` needs nothing on the host from the step before, so it can start while that one runs.
`sample` does: penalties, grammars and Mirostat depend on the last token.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchmill.kernels.ops.rows import RowKernel
from batchmill.kernels.ops.sampler import LogprobsTensors
from batchmill.worker.engine.candidates import CandidateScores, score_candidates, with_candidates
from batchmill.worker.engine.chunks import Chunks
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.sampling.sampler import SampledSlab, SampledTokens, Sampler, split_rows
from batchmill.worker.engine.sampling.table import NO_LOGPROBS, SamplingTable
from batchmill.worker.engine.sequence import Sequence
from batchmill.worker.engine.sequence_table import Indices
from batchmill.worker.engine.transfer import fence, to_device, to_host

T = TypeVar("T")

_NONE_SAMPLED = SampledTokens(np.zeros(0, np.int32), np.zeros(0, bool), np.zeros(0, np.float32))


class ForwardOutput(NamedTuple):
    """`hidden` has a row for each sequence that samples a token, then the rows to score, the
    rows to pool, and last the rows with candidates."""

    hidden: Tensor
    sampling: Chunks
    scoring: Chunks  # the positions whose next token is scored
    choosing: Chunks  # the positions with candidates
    pooling: Chunks  # those that end a prompt which is pooled


class StepResult(NamedTuple):
    """What a step gave the sequences that are still running."""

    sampling: Chunks
    sampled: SampledTokens
    logprobs: list[tuple[Sequence, TokenLogprobs]]
    prompt_logprobs: list[tuple[Sequence, TokenLogprobs]]
    candidate_logprobs: list[tuple[Sequence, list[float]]]
    pooled: list[tuple[Sequence, NDArray[np.float32]]]


class LaunchedStep(NamedTuple):
    """A step that the device may still be working on."""

    chunks: Chunks
    sampling: Chunks
    sampled: list[SampledSlab]
    scoring: Chunks
    spans: list[tuple[int, int]]  # the length of each of those, and its number of alternatives
    logprobs: LogprobsTensors | None
    ranks: Tensor | None  # of the scored tokens, if any sequence asks for them
    wait: Callable[[], None]
    candidates: CandidateScores | None = None
    pooled: tuple[Chunks, Tensor] | None = None

    def read(self) -> StepResult:
        self.wait()
        is_running = self.sampling.is_running
        columns = zip(_NONE_SAMPLED, *(slab.read() for slab in self.sampled), strict=True)
        sampled = SampledTokens(*(np.concatenate(column)[is_running] for column in columns))
        candidates = self.candidates.read() if self.candidates else []
        return StepResult(
            self.sampling[is_running],
            sampled,
            self._logprobs(),
            self._prompt_logprobs(),
            candidates,
            _of_running(self.pooled[0], self.pooled[1].numpy()) if self.pooled else [],
        )

    def _logprobs(self) -> list[tuple[Sequence, TokenLogprobs]]:
        if all(slab.logprobs is None for slab in self.sampled):
            return []
        wanted = np.concatenate([slab.batch.logprobs for slab in self.sampled]) != NO_LOGPROBS
        logprobs = chain.from_iterable(slab.read_logprobs() for slab in self.sampled)
        return _of_running(self.sampling[wanted], logprobs)

    def _prompt_logprobs(self) -> list[tuple[Sequence, TokenLogprobs]]:
        if self.logprobs is None:
            return []
        scored = _of_running(self.scoring, split_rows(self.logprobs, self.spans))
        if self.ranks is not None:
            spanned = self.ranks.split([length for length, _ in self.spans])
            running = compress(spanned, self.scoring.is_running)
            for (sequence, logprobs), ranks in zip(scored, running, strict=True):
                if sequence.request.ranks_prompt:
                    logprobs.rank_words = ranks.numpy().tobytes()
        return scored


class Executor:
    def __init__(
        self,
        forward: Callable[[Tensor, HostBatch], Tensor],
        sampler: Sampler,
        device: torch.device,
        pooler: RowKernel | None = None,
    ) -> None:
        self._pooler = pooler
        self._forward = forward
        self._sampler = sampler
        self._device = device

    @torch.inference_mode()
    def forward(self, chunks: Chunks, unread: LaunchedStep | None) -> ForwardOutput:
        """A chunk may take one token more than its sequence has: the one that `unread` samples."""
        table, indices = chunks.table, chunks.indices
        lengths, prompt_lengths = table.length[indices], table.prompt_length[indices]
        first_rows = np.concatenate([[0], (chunks.ends - chunks.starts).cumsum()])

        tokens = table.last_token[indices].repeat(chunks.ends - chunks.starts)
        is_prefill = chunks.starts < lengths - 1
        rows = first_rows[:-1][is_prefill].tolist()
        for (sequence, start, end), row in zip(chunks[is_prefill], rows, strict=True):
            tokens[row : row + end - start] = sequence.tokens[start:end]
        inputs = to_device(tokens, np.int32, self._device)
        if unread and (awaits := table.has_placeholder[indices]).any():
            self._feed_back(unread, indices[awaits], first_rows[:-1][awaits], inputs)

        samples = (chunks.ends >= lengths) & (table.max_length[indices] > prompt_lengths)
        scored = replace(chunks, ends=np.minimum(chunks.ends, prompt_lengths - 1))
        scores = table.scores_prompt[indices] & (scored.starts < scored.ends)
        scoring = scored[scores]
        firsts = first_rows[:-1][scores]
        rows_to_score = map(np.arange, firsts, firsts + scoring.ends - scoring.starts)
        choosing, rows_to_choose = with_candidates(chunks, first_rows)
        pools = table.pools[indices] & (chunks.ends == prompt_lengths)
        last_rows = first_rows[1:] - 1
        output_rows = np.concatenate(
            [last_rows[samples], *rows_to_score, last_rows[pools], rows_to_choose]
        )
        hidden = self._forward(inputs, HostBatch.of(chunks, first_rows, output_rows))
        return ForwardOutput(hidden, chunks[samples], scoring, choosing, chunks[pools])

    @torch.inference_mode()
    def sample(
        self, forwarded: ForwardOutput, chunks: Chunks, settings: SamplingTable
    ) -> LaunchedStep:
        """`chunks` leaves out the sequences that have stopped since `forward`."""
        hidden, sampling, scoring, choosing, pooling = forwarded
        rows = sampling.is_running.nonzero()[0]
        table, indices = chunks.table, sampling.indices[rows]
        order, batch = settings.batch(indices, table.length[indices] - table.prompt_length[indices])
        rows = rows[order]
        sampled = self._sampler.sample(self._take(hidden, rows), batch)

        spans, logprobs, ranks = [], None, None
        is_running = scoring.is_running
        to_score = is_running.repeat(scoring.ends - scoring.starts).nonzero()[0]
        if scoring := scoring[is_running]:
            spans = [(end - start, s.request.prompt_logprobs or 0) for s, start, end in scoring]
            logprobs, ranks = self._score(self._take(hidden[len(sampling) :], to_score), scoring)
        chosen = score_candidates(self._sampler, hidden, choosing) if choosing else None
        pooled = (pooling, self._pool(forwarded)) if pooling else None
        wait = fence(self._device)
        return LaunchedStep(
            chunks, sampling[rows], sampled, scoring, spans, logprobs, ranks, wait, chosen, pooled
        )

    def _feed_back(
        self, unread: LaunchedStep, indices: Indices, rows: Indices, inputs: Tensor
    ) -> None:
        places = unread.sampling.table.column()
        places[unread.sampling.indices] = np.arange(len(unread.sampling))
        sources, targets = to_device([places[indices], rows], np.int64, self._device)
        tokens = torch.cat([slab.on_device for slab in unread.sampled])
        # NO_TOKEN has no embedding. What is computed in its place is never read.
        inputs.index_copy_(0, targets, tokens.index_select(0, sources).clamp(min=0))

    def _take(self, hidden: Tensor, rows: Indices) -> Tensor:
        if (rows == np.arange(len(rows))).all():
            return hidden[: len(rows)]
        return hidden.index_select(0, to_device(rows, np.int32, self._device))

    def _pool(self, forwarded: ForwardOutput) -> Tensor:
        assert self._pooler is not None
        hidden, sampling, scoring, _, pooling = forwarded
        first = len(sampling) + (scoring.ends - scoring.starts).sum()
        return to_host(self._pooler(self._take(hidden, first + np.arange(len(pooling)))).float())

    def _score(self, hidden: Tensor, scoring: Chunks) -> tuple[LogprobsTensors, Tensor | None]:
        targets = np.concatenate([s.tokens[start + 1 : end + 1] for s, start, end in scoring])
        requests = [sequence.request for sequence in scoring.sequences]
        top = max(request.prompt_logprobs or 0 for request in requests)
        with_ranks = any(request.ranks_prompt for request in requests)
        return self._sampler.score(hidden, targets, top, with_ranks)


def _of_running(chunks: Chunks, values: Iterable[T]) -> list[tuple[Sequence, T]]:
    return list(compress(zip(chunks.sequences, values, strict=True), chunks.is_running.tolist()))
