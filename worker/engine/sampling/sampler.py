"""The sampler: from a step's hidden states to tokens and log-probabilities.

Logits are computed for a slab of rows at a time, to bound their memory. The device may still be
working on the results: `read` them after a fence.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN
from batchmill.kernels.ops.sampler import LogprobsTensors, SamplingKernel, SamplingTensors
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.sampling.logits_processors import LogitsEditor
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.transfer import to_device, to_host

_SLAB_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


class SampledToken(NamedTuple):
    """A sequence's next token: NO_TOKEN if its logits were not `finite`, or all were banned."""

    token: int
    finite: bool
    surprise: float
    logprobs: TokenLogprobs | None  # of this token alone


class SampledSlab(NamedTuple):
    """The tokens sampled from one slab, on their way to the host."""

    states: list[SamplingState]
    on_device: Tensor  # the tokens again
    best: Tensor
    tokens: Tensor
    surprises: Tensor | None
    logprobs: LogprobsTensors | None

    def read(self) -> Iterator[SampledToken]:
        rows = len(self.states)
        finite = [best != NO_TOKEN for best in self.best.tolist()]
        surprises = [0.0] * rows if self.surprises is None else self.surprises.tolist()
        logprobs: list[TokenLogprobs | None] = [None] * rows
        if self.logprobs is not None:
            widths = [state.request.logprobs for state in self.states]
            logprobs = list(split_rows(self.logprobs, [(1, width) for width in widths]))
        return map(SampledToken, self.tokens.tolist(), finite, surprises, logprobs)


def split_rows(
    logprobs: LogprobsTensors, spans: Iterable[tuple[int, int | None]]
) -> Iterator[TokenLogprobs | None]:
    """Cut the rows into spans, each given by its length and how many alternatives it wants."""
    own, ids, tops = (column.numpy().view(np.int32) for column in logprobs)
    packed: dict[int, bytes] = {}  # all the rows, for each width
    start = 0
    for length, wanted in spans:
        if wanted is None:
            yield None
        else:
            width = min(wanted, ids.shape[1])
            if width not in packed:
                packed[width] = np.column_stack([own, ids[:, :width], tops[:, :width]]).tobytes()
            size = len(packed[width]) // len(own)
            yield TokenLogprobs(width, packed[width][start * size : (start + length) * size])
        start += length


def slab_rows(width: int, device: torch.device) -> int:
    return max(1, _SLAB_LOGITS[device.type] // width)


class Sampler:
    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        kernel: SamplingKernel,
        width: int,
        device: torch.device,
        tokens: int | None = None,
    ) -> None:
        self._tokens = tokens  # the logits past these are padding
        self._logits = logits
        self._kernel = kernel
        self._device = device
        self._editor = LogitsEditor(kernel, width, device)
        self.slab_rows = slab_rows(width, device)

    def score(
        self, hidden: Tensor, targets: list[int], top: int, with_ranks: bool = False
    ) -> tuple[LogprobsTensors, Tensor | None]:
        wanted = to_device(targets, np.int32, self._device)
        slabs = zip(hidden.split(self.slab_rows), wanted.split(self.slab_rows), strict=True)
        parts, ranks = [], []
        for rows, ids in slabs:
            logits = self._logits(rows)
            parts.append(self._kernel.score(logits, ids, top))
            if with_ranks:  # a count is exact in any order, so it needs no kernel of ours
                own = logits.gather(1, ids.long()[:, None])
                ranks.append((logits[:, : self._tokens] >= own).sum(1).clamp(min=1).int())
        columns = (to_host(torch.cat(column)) for column in zip(*parts, strict=True))
        return LogprobsTensors(*columns), to_host(torch.cat(ranks)) if ranks else None

    def sample(self, hidden: Tensor, states: list[SamplingState]) -> list[SampledSlab]:
        """Choose a token for each row. Those that `needs_sampling` come last."""
        slabs = (slice(row, row + self.slab_rows) for row in range(0, len(states), self.slab_rows))
        return [self._sample_slab(hidden[rows], states[rows]) for rows in slabs]

    def _sample_slab(self, hidden: Tensor, states: list[SamplingState]) -> SampledSlab:
        logits = self._logits(hidden)
        widths = [s.request.logprobs for s in states if s.request.logprobs is not None]
        tokens = best = self._kernel.best(logits)
        surprises = logprobs = None
        plain = bisect_left(states, True, key=lambda state: state.needs_sampling)
        if drawing := states[plain:]:
            edited = logits[plain:]
            if any(state.edits_logits for state in drawing):
                edited = edited.clone() if widths else edited  # logprobs are the model's own
                self._editor.edit_logits(edited, drawing)
            columns = np.array(list(map(_settings, drawing))).T
            settings = to_device(columns, np.float32, self._device)
            params = SamplingTensors(*settings)._replace(top_k=settings[2].int())
            drawn, surprises = self._kernel.draw(edited, params)
            tokens = torch.cat([best[:plain], drawn])
            surprises = to_host(torch.nn.functional.pad(surprises, (plain, 0)))
        if widths:
            logprobs = self._kernel.score(logits, tokens.clamp(min=0), max(widths))
            logprobs = LogprobsTensors(*map(to_host, logprobs))
        return SampledSlab(states, tokens, to_host(best), to_host(tokens), surprises, logprobs)


def _settings(state: SamplingState) -> tuple[float, ...]:
    """A row of `SamplingTensors`."""
    if state.greedy:
        return 1.0, 1.0, 0, 1.0, math.inf, 0.0  # only the best tokens stay, and the first is taken
    sampling = state.request.sampling
    temperature, top_k = min(sampling.temperature, 1e30), min(sampling.top_k, 2**24)
    return temperature, sampling.min_p, top_k, sampling.top_p, state.max_surprise, state.uniform()
