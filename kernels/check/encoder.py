"""The trials of the kernels that work on packed sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import EXAMPLE_WIDTH, Trial, trial_of
from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool, PackedSequences

_LENGTHS = (1, 7, 32, 139)  # less than a tile, a whole one, and several with a part
_BATCHES = ((0, 1, 2, 3), (3,), (2, 0, 3, 1, 0))


@trial_of(EncoderAttention, lambda: [EncoderAttention(2, 64)])
def encoder_attention(spec: EncoderAttention, trial: Trial) -> None:
    trial.allow_rounding()
    for qkv in trial.activations(sum(_LENGTHS), 3 * spec.width):
        _compare(spec, qkv, trial)


@trial_of(MeanPool, lambda: [MeanPool(EXAMPLE_WIDTH)])
def mean_pool(spec: MeanPool, trial: Trial) -> None:
    _compare(spec, trial.normal(sum(_LENGTHS), spec.width), trial)


def _compare(spec: EncoderAttention | MeanPool, sample: Tensor, trial: Trial) -> None:
    device, kernel = trial.backend.device, trial.backend.make(spec)
    rows_of = torch.arange(len(sample), device=device).split(_LENGTHS)

    def packed(batch: Sequence[int]) -> PackedSequences:
        return PackedSequences.of([_LENGTHS[index] for index in batch], device)

    def run(batch: Sequence[int]) -> Run:
        rows = torch.cat([rows_of[index] for index in batch])
        sources = torch.tensor(batch, device=device) if isinstance(spec, MeanPool) else rows
        return Run(sources, [kernel(sample[rows], packed(batch))])

    reference = trial.reference.make(spec)
    trial.comparison.add(map(run, _BATCHES), lambda: [reference(sample, packed(_BATCHES[0]))])
