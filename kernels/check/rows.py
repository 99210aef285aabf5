"""The trials of the kernels that work row by row: norms, activations, the mixer and the sampler."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import SAMPLE_ROWS, Trial
from batchmill.kernels.interface import Backend, Draws

_DRAWS = (  # temperature, min_p, top_k, top_p, max_surprise, uniform
    (0.9, 0.0, 0, 1.0, math.inf, 0.7),
    (1.5, 0.01, 20, 1.0, math.inf, 0.8),
    (1.2, 0.0, 0, 0.9, 9.0, 0.6),
)
# Rows of logits are long and no sampler has tiles, so these few stand in for `branch_rows`.
_SAMPLER_ROWS = (1, 2 * len(_DRAWS) + 1)


def rms_norm(width: int, trial: Trial) -> None:
    norm, x = trial.norm(width), trial.normal(SAMPLE_ROWS, width)
    _compare(lambda backend, x: [backend.rms_norm(norm)(x)], [x], trial)


def gated_activation(width: int, trial: Trial) -> None:
    for x in trial.activations(SAMPLE_ROWS, 2 * width):
        _compare(lambda backend, x: [backend.gated_activation(width)(x)], [x], trial)


def mixer(experts: int, slots: int, renormalize: bool, width: int | None, trial: Trial) -> None:
    def route(backend: Backend, logits: Tensor) -> tuple[Tensor, Tensor]:
        return backend.mixer(experts, slots, renormalize, width).route(logits)

    def mix(backend: Backend, outputs: Tensor, shares: Tensor) -> list[Tensor]:
        residual = torch.ones_like(outputs[:, 0], dtype=torch.float32)
        kernel = backend.mixer(experts, slots, renormalize, width)
        kernel.add_to(residual, outputs.flatten(0, 1), shares, 0.5)
        return [residual]

    _compare(route, [trial.normal(SAMPLE_ROWS, experts)], trial)
    if width is not None:
        shares = trial.normal(SAMPLE_ROWS, slots).softmax(1)
        for outputs in trial.activations(SAMPLE_ROWS, slots, width):
            _compare(mix, [outputs, shares], trial)


def sampler(tokens: int, width: int, trial: Trial) -> None:
    columns = torch.tensor(_DRAWS).T.contiguous().to(trial.backend.device)
    draws = Draws(*columns)._replace(top_k=columns[2].int())
    logits = 4 * trial.normal(len(_DRAWS), width)
    if width > tokens:
        logits[:, -1] = logits.max() + 1  # the likeliest id is not a token
    targets = trial.normal(len(_DRAWS), tokens).argmax(1).int()
    poisoned = logits.clone()
    poisoned[1, -1] = math.nan

    def choose(
        backend: Backend, logits: Tensor, poisoned: Tensor, targets: Tensor, *draws: Tensor
    ) -> list[Tensor]:
        kernel = backend.sampler(tokens, width)
        scores = kernel.score(logits, targets, min(3, tokens))
        return [kernel.best(poisoned), *kernel.draw(logits, Draws(*draws)), *scores]

    patterns = [trial.repeats(rows, len(_DRAWS)) for rows in _SAMPLER_ROWS]
    _compare(choose, [logits, poisoned, targets, *draws], trial, patterns)


def _compare(
    compute: Callable[..., Sequence[Tensor]],
    sample: list[Tensor],
    trial: Trial,
    patterns: list[Tensor] | None = None,
) -> None:
    """`compute` takes a back end, and the same rows of each of the sample's tensors."""
    runs = (
        Run(rows, compute(trial.backend, *(tensor[rows] for tensor in sample)))
        for rows in patterns or trial.row_patterns()
    )
    trial.comparison.add(runs, partial(compute, trial.reference, *sample))
