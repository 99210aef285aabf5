"""The trial of the sampler."""

import math

import torch
from torch import Tensor

from batchmill.kernels.check.rows import LOGIT_ROWS, LOGIT_SAMPLE, compare
from batchmill.kernels.check.trial import Trial, trial_of
from batchmill.kernels.interface import Backend
from batchmill.kernels.ops.sampler import (
    NO_MASK,
    LogitEdits,
    SamplerSpec,
    SamplingTensors,
    mask_words,
)

_DRAWS = (  # temperature, min_p, top_k, top_p, max_surprise, uniform
    (0.9, 0.0, 0, 1.0, math.inf, 0.7),
    (1.5, 0.01, 20, 0.95, math.inf, 0.8),
    (1.2, 0.0, 0, 0.9, 9.0, 0.6),
)


@trial_of(SamplerSpec, lambda: [SamplerSpec(1000, 1024)])
def sampler(spec: SamplerSpec, trial: Trial) -> None:
    patterns = [trial.repeats(rows, LOGIT_SAMPLE) for rows in LOGIT_ROWS]
    logits = 4 * trial.normal(LOGIT_SAMPLE, spec.width)
    _try_edits(spec, trial, logits, patterns)
    _try_choices(spec, trial, logits, patterns)


def _try_choices(spec: SamplerSpec, trial: Trial, logits: Tensor, patterns: list[Tensor]) -> None:
    columns = torch.tensor(_DRAWS).T.contiguous().to(trial.backend.device)
    params = SamplingTensors(*columns)._replace(top_k=columns[2].int())
    if spec.width > spec.tokens:
        logits[:, -1] = logits.max() + 1  # the likeliest id is not a token
    targets = trial.normal(LOGIT_SAMPLE, spec.tokens).argmax(1).int()
    poisoned = logits.clone()
    poisoned[1, -1] = math.nan

    def choose(
        backend: Backend, logits: Tensor, poisoned: Tensor, targets: Tensor, *params: Tensor
    ) -> list[Tensor]:
        kernel = backend.make(spec)
        scores = kernel.score(logits, targets, min(3, spec.tokens))
        return [kernel.best(poisoned), *kernel.draw(logits, SamplingTensors(*params)), *scores]

    compare(choose, [logits, poisoned, targets, *params], trial, patterns)


def _try_edits(spec: SamplerSpec, trial: Trial, logits: Tensor, patterns: list[Tensor]) -> None:
    """Every edit is exactly rounded, so the logits are compared as bits."""
    device, half = trial.backend.device, spec.width // 2
    orders = [torch.randperm(spec.width, generator=trial.generator)[:half] for _ in range(2)]
    ids, amounts = torch.cat(orders).int().to(device), trial.normal(2 * half)
    masks = trial.normal(3, mask_words(spec.width)).view(torch.int32)
    masks[1, ::2], masks[2] = 0, -1
    rows = [  # start, biases, seen, divisor, allowed, asides
        (0, half, half, 0, NO_MASK, NO_MASK),
        (half, 0, half // 3, 0, 0, NO_MASK),
        (half - half // 5, half // 5, half // 7, 0, 1, 2),
    ]
    columns = list(torch.tensor(rows, dtype=torch.int32).T.to(device))
    columns[3] = torch.tensor([1.3, 0.7, 1.1]).to(device)
    logits = logits.clone()
    logits[2, 0] = 100  # it is barred, but passes as an aside

    def edit(backend: Backend, logits: Tensor, *columns: Tensor) -> list[Tensor]:
        edited = logits.clone()
        backend.make(spec).edit(edited, LogitEdits(ids, amounts, masks, *columns))
        return [edited.view(torch.int32)]

    compare(edit, [logits, *columns], trial, patterns)
