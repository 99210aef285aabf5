"""From a step's hidden states to tokens and scores, a slab of logits at a time.

Launching returns tensors that may still be in the making; `read` them after a fence.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.interface import NO_TOKEN
from batchmill.kernels.ops.sampler import Draws, SamplingKernel, Scores
from batchmill.worker.engine.logprobs import TokenScores
from batchmill.worker.engine.sampling.logits_processors import edit_logits
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.transfer import to_device, to_host

_SLAB_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


class Pick(NamedTuple):
    """A choice's next token: NO_TOKEN if its logits were not `finite`, or all were banned."""

    token: int
    finite: bool
    surprise: float
    score: TokenScores | None  # of this token alone


class Picks(NamedTuple):
    """A slab's picks, on their way to the host."""

    choices: list[SamplingState]
    on_device: Tensor  # the tokens again
    best: Tensor
    tokens: Tensor
    surprises: Tensor | None
    scores: Scores | None

    def read(self) -> Iterator[Pick]:
        rows = len(self.choices)
        finite = [best != NO_TOKEN for best in self.best.tolist()]
        surprises = [0.0] * rows if self.surprises is None else self.surprises.tolist()
        scores: list[TokenScores | None] = [None] * rows
        if self.scores is not None:
            widths = [choice.request.logprobs for choice in self.choices]
            scores = list(read_scores(self.scores, [(1, width) for width in widths]))
        return map(Pick, self.tokens.tolist(), finite, surprises, scores)


def read_scores(
    scores: Scores, spans: Iterable[tuple[int, int | None]]
) -> Iterator[TokenScores | None]:
    """Cut the rows into spans, each given by its length and how many alternatives it wants."""
    own, ids, tops = (column.numpy().view(np.int32) for column in scores)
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
            yield TokenScores(width, packed[width][start * size : (start + length) * size])
        start += length


def needs_draw(choice: SamplingState) -> bool:
    return not choice.greedy or choice.edits_logits


def slab_rows(width: int, device: torch.device) -> int:
    return max(1, _SLAB_LOGITS[device.type] // width)


class Sampler:
    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        sampler: SamplingKernel,
        width: int,
        device: torch.device,
    ) -> None:
        self._logits = logits
        self._sampler = sampler
        self._device = device
        self.slab_rows = slab_rows(width, device)

    def score(self, hidden: Tensor, targets: list[int], top: int) -> Scores:
        slabs = zip(
            hidden.split(self.slab_rows),
            to_device(targets, np.int32, self._device).split(self.slab_rows),
            strict=True,
        )
        scores = [self._sampler.score(self._logits(rows), wanted, top) for rows, wanted in slabs]
        return Scores(*(to_host(torch.cat(column)) for column in zip(*scores, strict=True)))

    def pick(self, hidden: Tensor, choices: list[SamplingState]) -> list[Picks]:
        """Choose a token for each row. Those that `needs_draw` come last."""
        return [
            self._pick(hidden[row : row + self.slab_rows], choices[row : row + self.slab_rows])
            for row in range(0, len(choices), self.slab_rows)
        ]

    def _pick(self, hidden: Tensor, choices: list[SamplingState]) -> Picks:
        logits = self._logits(hidden)
        widths = [c.request.logprobs for c in choices if c.request.logprobs is not None]
        tokens = best = self._sampler.best(logits)
        surprises = scores = None
        plain = bisect_left(choices, True, key=needs_draw)
        if drawing := choices[plain:]:
            edited = logits[plain:]
            if any(choice.edits_logits for choice in drawing):
                edited = edited.clone() if widths else edited  # scores are the model's own
                edit_logits(edited, drawing)
            settings = to_device(
                np.array(list(map(_settings, drawing))).T, np.float32, self._device
            )
            draws = Draws(*settings)._replace(top_k=settings[2].int())
            drawn, surprises = self._sampler.draw(edited, draws)
            tokens = torch.cat([best[:plain], drawn])
            surprises = to_host(torch.nn.functional.pad(surprises, (plain, 0)))
        if widths:
            scores = self._sampler.score(logits, tokens.clamp(min=0), max(widths))
            scores = Scores(*map(to_host, scores))
        return Picks(choices, tokens, to_host(best), to_host(tokens), surprises, scores)


def _settings(choice: SamplingState) -> tuple[float, ...]:
    """A row of `Draws`."""
    if choice.greedy:
        return 1.0, 1.0, 0, 1.0, math.inf, 0.0  # only the best tokens stay, and the first is taken
    sampling = choice.request.sampling
    return (
        min(sampling.temperature, 1e30),
        sampling.min_p,
        min(sampling.top_k, 2**24),
        sampling.top_p,
        choice.max_surprise,
        choice.uniform(),
    )
