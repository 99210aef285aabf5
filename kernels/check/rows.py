"""The trials of the kernels that work row by row: norms, activations and routers."""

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
from batchmill.kernels.ops.rows import GatedActivation, LayerNorm, Norm, SoftCap

LOGIT_SAMPLE = 3
# Rows of logits are long and their kernels have no tiles, so these stand in for `branch_rows`.
LOGIT_ROWS = (1, 2 * LOGIT_SAMPLE + 1)


@trial_of(Norm, lambda: [Norm(torch.ones(EXAMPLE_WIDTH), 1e-5)])
def rms_norm(like: Norm, trial: Trial) -> None:
    width = len(like.weight)
    norm, x = replace(like, weight=trial.norm(width).weight), trial.normal(SAMPLE_ROWS, width)
    compare(lambda backend, x: [backend.make(norm)(x)], [x], trial)


@trial_of(
    LayerNorm, lambda: [LayerNorm(torch.ones(EXAMPLE_WIDTH), torch.ones(EXAMPLE_WIDTH), 1e-5)]
)
def layer_norm(like: LayerNorm, trial: Trial) -> None:
    width = len(like.weight)
    norm = replace(like, weight=trial.norm(width).weight, bias=trial.normal(width))
    compare(
        lambda backend, x: [backend.make(norm)(x)], [1 + trial.normal(SAMPLE_ROWS, width)], trial
    )


@trial_of(GatedActivation, lambda: [GatedActivation(EXAMPLE_WIDTH, f) for f in (SILU, GELU_TANH)])
def gated_activation(like: GatedActivation, trial: Trial) -> None:
    spec = replace(like, activation=within_reach(like.activation))
    trial.allow_rounding()
    for x in trial.activations(SAMPLE_ROWS, 2 * spec.width):
        compare(lambda backend, x: [backend.make(spec)(x)], [x], trial)


@trial_of(SoftCap, lambda: [SoftCap(EXAMPLE_WIDTH, 30.0)])
def soft_cap(spec: SoftCap, trial: Trial) -> None:
    x = spec.cap * trial.normal(LOGIT_SAMPLE, spec.width)
    patterns = [trial.repeats(rows, LOGIT_SAMPLE) for rows in LOGIT_ROWS]
    compare(lambda backend, x: [backend.make(spec)(x)], [x], trial, patterns)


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

    compare(route, [trial.normal(SAMPLE_ROWS, spec.experts)], trial)
    if spec.width is not None:
        weights = trial.normal(SAMPLE_ROWS, spec.slots).softmax(1)
        for outputs in trial.activations(SAMPLE_ROWS, spec.slots, spec.width):
            compare(mix, [outputs, weights], trial)


def compare(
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
