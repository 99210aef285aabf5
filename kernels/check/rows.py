"""The trials of the kernels that work row by row: norms, activations, routers and samplers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batchmill.kernels.activations import GELU_TANH, SILU
from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import EXAMPLE_WIDTH, SAMPLE_ROWS, Trial, trial_of, within_reach
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.ops.rows import GatedActivation, Norm, SoftCap
from batchmill.kernels.ops.sampler import SamplerSpec, SamplingTensors

_DRAWS = (  # temperature, min_p, top_k, top_p, max_surprise, uniform
    (0.9, 0.0, 0, 1.0, math.inf, 0.7),
    (1.5, 0.01, 20, 1.0, math.inf, 0.8),
    (1.2, 0.0, 0, 0.9, 9.0, 0.6),
)
# Rows of logits are long and their kernels have no tiles, so these stand in for `branch_rows`.
_SAMPLER_ROWS = (1, 2 * len(_DRAWS) + 1)


@trial_of(Norm, lambda: [Norm(torch.ones(EXAMPLE_WIDTH), 1e-5)])
def rms_norm(like: Norm, trial: Trial) -> None:
    width = len(like.weight)
    norm, x = replace(like, weight=trial.norm(width).weight), trial.normal(SAMPLE_ROWS, width)
    _compare(lambda backend, x: [backend.make(norm)(x)], [x], trial)


@trial_of(GatedActivation, lambda: [GatedActivation(EXAMPLE_WIDTH, f) for f in (SILU, GELU_TANH)])
def gated_activation(like: GatedActivation, trial: Trial) -> None:
    spec = replace(like, activation=within_reach(like.activation))
    trial.allow_rounding()
    for x in trial.activations(SAMPLE_ROWS, 2 * spec.width):
        _compare(lambda backend, x: [backend.make(spec)(x)], [x], trial)


@trial_of(SoftCap, lambda: [SoftCap(EXAMPLE_WIDTH, 30.0)])
def soft_cap(spec: SoftCap, trial: Trial) -> None:
    x = spec.cap * trial.normal(len(_DRAWS), spec.width)
    patterns = [trial.repeats(rows, len(_DRAWS)) for rows in _SAMPLER_ROWS]
    _compare(lambda backend, x: [backend.make(spec)(x)], [x], trial, patterns)


def _example_routers() -> list[RouterSpec]:
    return [RouterSpec(8, 2, True, EXAMPLE_WIDTH, bias) for bias in (None, torch.zeros(8))]


@trial_of(RouterSpec, _example_routers)
def router(spec: RouterSpec, trial: Trial) -> None:
    if spec.sigmoid_bias is not None:
        spec = replace(spec, sigmoid_bias=trial.normal(spec.experts) / 4)

    def route(backend: Backend, logits: Tensor) -> tuple[Tensor, Tensor]:
        return backend.make(spec).route(logits)

    def mix(backend: Backend, outputs: Tensor, weights: Tensor) -> list[Tensor]:
        residual = torch.ones_like(outputs[:, 0], dtype=torch.float32)
        backend.make(spec).add_to(residual, outputs.flatten(0, 1), weights, 0.5)
        return [residual]

    _compare(route, [trial.normal(SAMPLE_ROWS, spec.experts)], trial)
    if spec.width is not None:
        weights = trial.normal(SAMPLE_ROWS, spec.slots).softmax(1)
        for outputs in trial.activations(SAMPLE_ROWS, spec.slots, spec.width):
            _compare(mix, [outputs, weights], trial)


@trial_of(SamplerSpec, lambda: [SamplerSpec(1000, 1024)])
def sampler(spec: SamplerSpec, trial: Trial) -> None:
    tokens, width = spec.tokens, spec.width
    columns = torch.tensor(_DRAWS).T.contiguous().to(trial.backend.device)
    params = SamplingTensors(*columns)._replace(top_k=columns[2].int())
    logits = 4 * trial.normal(len(_DRAWS), width)
    if width > tokens:
        logits[:, -1] = logits.max() + 1  # the likeliest id is not a token
    targets = trial.normal(len(_DRAWS), tokens).argmax(1).int()
    poisoned = logits.clone()
    poisoned[1, -1] = math.nan

    def choose(
        backend: Backend, logits: Tensor, poisoned: Tensor, targets: Tensor, *params: Tensor
    ) -> list[Tensor]:
        kernel = backend.make(spec)
        scores = kernel.score(logits, targets, min(3, tokens))
        return [kernel.best(poisoned), *kernel.draw(logits, SamplingTensors(*params)), *scores]

    patterns = [trial.repeats(rows, len(_DRAWS)) for rows in _SAMPLER_ROWS]
    _compare(choose, [logits, poisoned, targets, *params], trial, patterns)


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
