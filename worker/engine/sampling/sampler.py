"""The sampler: from a step's hidden states to tokens and log-probabilities.

Logits are computed for a slab of rows at a time, to bound their memory. The device may still be
working on the results: `read` them after a fence.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN
from batchmill.kernels.ops.sampler import LogprobsTensors, SamplingKernel, SamplingTensors
from batchmill.worker.engine.logprobs import TokenLogprobs
from batchmill.worker.engine.sampling.logits_processors import LogitsEditor
from batchmill.worker.engine.sampling.table import NO_LOGPROBS, SamplingBatch
from batchmill.worker.engine.transfer import to_device, to_host

_SLAB_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


class SampledTokens(NamedTuple):
    """Each row's next token: NO_TOKEN if its logits were not finite, or all were banned."""

    tokens: NDArray[np.int32]
    is_finite: NDArray[np.bool_]
    surprises: NDArray[np.float32]


class SampledSlab(NamedTuple):
    """The tokens sampled from one slab, on their way to the host."""

    batch: SamplingBatch
    on_device: Tensor  # the tokens again
    best: Tensor
    tokens: Tensor
    surprises: Tensor | None
    logprobs: LogprobsTensors | None

    def read(self) -> SampledTokens:
        tokens = self.tokens.numpy()
        surprises = np.zeros(len(tokens), np.float32)
        if self.surprises is not None:
            surprises[self.batch.first_drawn :] = self.surprises.numpy()
        return SampledTokens(tokens, self.best.numpy() != NO_TOKEN, surprises)

    def read_logprobs(self) -> Iterator[TokenLogprobs]:
        """One for each row that asks for them."""
        if self.logprobs is None:
            return iter(())
        return split_rows(self.logprobs, zip(repeat(1), self.batch.logprobs.tolist()))


def split_rows(
    logprobs: LogprobsTensors, spans: Iterable[tuple[int, int]]
) -> Iterator[TokenLogprobs]:
    """Cut the rows into spans, each given by its length and how many alternatives it wants."""
    own, ids, tops = (column.numpy().view(np.int32) for column in logprobs)
    packed: dict[int, bytes] = {}  # all the rows, for each width
    start = 0
    for length, wanted in spans:
        if wanted != NO_LOGPROBS:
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
        self, hidden: Tensor, targets: ArrayLike, top: int, with_ranks: bool = False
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

    def score_several(self, hidden: Tensor, targets: Sequence[Sequence[int]]) -> Tensor:
        """The logprobs of each row's targets, one row after another."""
        parts = []
        for start in range(0, len(hidden), self.slab_rows):
            slab = targets[start : start + self.slab_rows]
            logits = self._logits(hidden[start : start + self.slab_rows])
            firsts = to_device([tokens[0] for tokens in slab], np.int32, self._device)
            pairs = [(row, token) for row, tokens in enumerate(slab) for token in tokens]
            rows, ids = to_device(np.array(pairs).T, np.int64, self._device)
            # The kernel scores one token a row. The others differ from it as their logits do.
            gaps = logits[rows, ids].float() - logits[rows, firsts.long()[rows]].float()
            own, _, _ = self._kernel.score(logits, firsts, 0)
            parts.append(own[rows] + gaps)
        return to_host(torch.cat(parts))

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> list[SampledSlab]:
        """Choose a token for each row."""
        size = self.slab_rows
        return [
            self._sample_slab(hidden[row : row + size], batch.part(row, row + size))
            for row in range(0, len(hidden), size)
        ]

    def _sample_slab(self, hidden: Tensor, batch: SamplingBatch) -> SampledSlab:
        logits = self._logits(hidden)
        top, plain = int(batch.logprobs.max()), batch.first_drawn
        tokens = best = self._kernel.best(logits)
        surprises = logprobs = None
        if plain < len(logits):
            drawing = logits[plain:]
            if batch.edited:
                if top != NO_LOGPROBS:  # logprobs are the model's own
                    drawing = drawing.clone()
                self._editor.edit_logits(drawing[batch.first_edited - plain :], batch.edited)
            settings = to_device(batch.settings[:, plain:], np.float32, self._device)
            params = SamplingTensors(*settings)._replace(top_k=settings[2].int())
            drawn, surprises = self._kernel.draw(drawing, params)
            tokens = torch.cat([best[:plain], drawn])
            surprises = to_host(surprises)
        if top != NO_LOGPROBS:
            logprobs = self._kernel.score(logits, tokens.clamp(min=0), top)
            logprobs = LogprobsTensors(*map(to_host, logprobs))
        return SampledSlab(batch, tokens, to_host(best), to_host(tokens), surprises, logprobs)
