"""The trials of the convolution and the recurrence: the same sequences, cut in two ways."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import EXAMPLE_WIDTH, Trial, trial_of
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.recurrent import Convolution, Recurrence, RecurrentMetadata

Spec = Convolution | Recurrence

# Each sequence's tokens, as rows of the sample. The first two start alike.
_FIRST = [*range(10)]
_SECOND = [*range(6), 10, 11, 12]
_SHORT = [13, 14]
_PADDING = 15  # the last row
_SLOTS = 6


class _Chunk(NamedTuple):
    tokens: list[int]
    start: int
    end: int
    slots: tuple[int, int]


class _Step(NamedTuple):
    chunks: list[_Chunk]
    padding: int = 0  # rows, and as many sequences


_first, _second, _short = (partial(_Chunk, tokens) for tokens in (_FIRST, _SECOND, _SHORT))

_WHOLE = (_Step([_first(0, 10, (0, 1)), _short(0, 2, (0, 2)), _second(0, 9, (0, 3))], padding=1),)
# A prefill; a step in which two sequences go on from its state; and a padded decode step.
_CUT = (
    _Step([_first(0, 6, (5, 2))]),
    _Step([_first(6, 9, (2, 0)), _short(0, 1, (5, 3)), _second(6, 8, (2, 4))]),
    _Step([_second(8, 9, (4, 2)), _first(9, 10, (0, 1)), _short(1, 2, (3, 5))], padding=2),
)


def _example_convolutions() -> list[Convolution]:
    return [Convolution(torch.zeros(4, EXAMPLE_WIDTH), torch.zeros(EXAMPLE_WIDTH), silu=True)]


def _example_recurrences() -> list[Recurrence]:
    by_head = torch.zeros(4)
    return [Recurrence(2, 4, 32, 64, by_head, by_head, skip) for skip in (None, by_head)]


@trial_of(Convolution, _example_convolutions)
def convolution(like: Convolution, trial: Trial) -> None:
    spec = replace(like, weight=trial.normal(*like.weight.shape), bias=trial.normal(like.inputs))
    for x in trial.activations(_PADDING + 1, spec.inputs):
        _compare(spec, x, trial)


@trial_of(Recurrence, _example_recurrences)
def recurrence(like: Recurrence, trial: Trial) -> None:
    heads = like.value_heads
    spec = replace(
        like,
        rates=(trial.normal(heads) - 1).exp(),
        step_bias=trial.normal(heads),
        skip=None if like.skip is None else trial.normal(heads),
        step_limits=like.step_limits if like.step_limits == (0, math.inf) else (0.3, 1.5),
    )
    _compare(spec, trial.normal(_PADDING + 1, spec.inputs), trial)


def _compare(spec: Spec, x: Tensor, trial: Trial) -> None:
    def expected() -> list[Tensor]:
        ((sources, (results,)),) = _run(trial.reference, spec, x, _WHOLE)
        return [results.new_empty(len(x), results.shape[1]).index_put((sources,), results)]

    runs = (_run(trial.backend, spec, x, steps) for steps in (_WHOLE, _CUT))
    trial.comparison.add(chain(*runs), expected)


def _run(backend: Backend, spec: Spec, x: Tensor, steps: Sequence[_Step]) -> Iterator[Run]:
    kernel = backend.make(spec)
    cache = kernel.new_cache(_SLOTS).fill_(math.nan)
    for step in steps:
        tokens = [token for c in step.chunks for token in c.tokens[c.start : c.end]]
        sources = torch.tensor(tokens + [_PADDING] * step.padding, device=x.device)
        yield Run(sources, [kernel(x[sources], _batch(step, x.device), cache)])


def _batch(step: _Step, device: torch.device) -> RecurrentMetadata:
    chunks, padding = step
    counts = [chunk.end - chunk.start for chunk in chunks]
    fields = (
        [position for c in chunks for position in range(c.start, c.end)] + [-1] * padding,
        [index for index, count in enumerate(counts) for _ in range(count)] + [0] * padding,
        list(accumulate(counts + [0] * padding, initial=0)),
        [chunk.slots for chunk in chunks] + [(0, 0)] * padding,
    )
    tensors = (torch.tensor(field, dtype=torch.int32, device=device) for field in fields)
    return RecurrentMetadata(*tensors)
