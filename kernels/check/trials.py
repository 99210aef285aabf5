"""Runs a kind of kernel and its reference on the same random inputs, and returns their distance.

Large inputs repeat a small random one, so the reference has little to do while every output of the
kernel is still compared. The periods are primes, which no tile size divides.
"""

import math
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from batchmill.kernels.interface import (
    BLOCK_TOKENS,
    AttentionSpec,
    Backend,
    Batch,
    Draws,
    Norm,
    Projection,
)
from batchmill.kernels.samples import random_weight
from batchmill.kernels.weights import Encoding, Weight

_ROW_PERIOD = 13
_OUTPUT_PERIOD = 37
_CPU_OUTPUTS = 256  # on a CPU the width matters only past the last whole panel of 64
_EXPERTS, _SLOTS = 3, 2

# The steps of the attention trial, as (blocks, first position, rows) of each sequence: a prefill;
# a mixed step in which two more sequences share its first blocks; and a decode step.
_FIRST, _SECOND, _THIRD, _ALONE = [5, 1, 3, 0, 2], [5, 1, 3, 0, 4], [5, 1, 3, 0, 6], [7]
_SHARED = 4 * BLOCK_TOKENS
_ATTENTION_STEPS = (
    [(_FIRST, 0, _SHARED + 7)],
    [(_FIRST, _SHARED + 7, 1), (_SECOND, _SHARED, 5), (_THIRD, _SHARED, 1), (_ALONE, 0, 3)],
    [(_FIRST, _SHARED + 8, 1), (_SECOND, _SHARED + 5, 1), (_THIRD, _SHARED + 1, 1), (_ALONE, 3, 1)],
)
_ATTENTION_BLOCKS = 8
_WINDOWS = (45, 1000)  # one hides whole tiles of keys, and one leaves them whole


class Trial:
    def __init__(self, backend: Backend, reference: Backend) -> None:
        self.backend = backend
        self.reference = reference
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.backend.device)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width) / 4, 1e-5)

    def row_patterns(self) -> list[Tensor]:
        """For each row count to try, the small input's row that each row repeats."""
        return [self.repeats(rows, _ROW_PERIOD) for rows in self.backend.branch_rows]

    def repeats(self, count: int, period: int) -> Tensor:
        return torch.arange(count, device=self.backend.device) % period

    def shrinkages(self, like: Weight) -> tuple[int, ...]:
        """What to divide the weights' range by: AVX2 takes one branch for large bytes, and another
        for small ones, such as those of --quantize."""
        is_bytes = like.encoding is Encoding.INT and (like.bits == 8 or like.units is not None)
        return (1, 4) if is_bytes and self.backend.isa == "avx2" else (1,)

    def weights(self, like: Weight, gated: bool, shrinkage: int) -> tuple[Weight, Weight, Tensor]:
        """A small weight, a full-size one that repeats it, and the small row of each full one."""
        halves = 1 + gated
        width = like.outputs // halves
        if self.backend.device.type == "cpu":
            width = _CPU_OUTPUTS + width % 64
        small = random_weight(like.format, halves * _OUTPUT_PERIOD, like.inputs, self.generator)
        small = _shrunk(small, shrinkage) if shrinkage > 1 else small
        pattern = torch.arange(width) % _OUTPUT_PERIOD
        rows = torch.cat([pattern + half * _OUTPUT_PERIOD for half in range(halves)])
        return small, small.take_rows(rows), rows.to(self.backend.device)


def _shrunk(weight: Weight, divisor: int) -> Weight:
    if weight.units is None or weight.scales is None:
        return replace(weight, codes=weight.codes // divisor + (128 - 128 // divisor))
    multipliers = (weight.scales / weight.units).round()
    return replace(weight, scales=(multipliers / divisor).ceil() * weight.units)


def distance(got: Tensor, expected: Tensor) -> float:
    """The largest error over the largest value, or the same for their norms, if that is more."""
    if got.shape != expected.shape or not got.isfinite().all():
        return math.inf
    errors, sizes = (got.float() - expected).abs(), expected.abs().clamp(min=1e-6)
    return max(float(errors.max() / sizes.max()), float(errors.norm() / sizes.norm()))


def linear(like: Projection, trial: Trial) -> float:
    return max(_linear(like, shrinkage, trial) for shrinkage in trial.shrinkages(like.weight))


def _linear(like: Projection, shrinkage: int, trial: Trial) -> float:
    small, full, outputs = trial.weights(like.weight, like.gated, shrinkage)
    bias = None if like.bias is None else trial.normal(small.outputs)
    sample = replace(like, weight=small, bias=bias, norm=like.norm and trial.norm(small.inputs))
    kernel = trial.backend.linear(
        replace(sample, weight=full, bias=None if bias is None else bias[outputs])
    )
    x = trial.normal(_ROW_PERIOD, small.inputs)
    expected = trial.reference.linear(sample)(x)[:, outputs[: len(outputs) // (1 + like.gated)]]
    distances = []
    for rows in trial.row_patterns():
        distances.append(distance(kernel(x[rows]), expected[rows]))
        if like.norm is None and not like.gated:  # as the projections onto the residual are
            residual = torch.ones_like(expected[rows])
            kernel.add_to(residual, x[rows], 0.5)
            distances.append(distance(2 * (residual - 1), expected[rows]))
    return max(distances)


def grouped_linear(like: Weight, gated: bool, trial: Trial) -> float:
    return max(
        _grouped_linear(like, gated, shrinkage, trial) for shrinkage in trial.shrinkages(like)
    )


def _grouped_linear(like: Weight, gated: bool, shrinkage: int, trial: Trial) -> float:
    smalls, fulls, outputs = zip(
        *(trial.weights(like, gated, shrinkage) for _ in range(_EXPERTS)), strict=True
    )
    kernel = trial.backend.grouped_linear(fulls, gated)
    reference = trial.reference.grouped_linear(smalls, gated)
    columns = outputs[0][: len(outputs[0]) // (1 + gated)]
    experts = trial.normal(_ROW_PERIOD, _EXPERTS).topk(_SLOTS).indices.int()
    x = trial.normal(_ROW_PERIOD, 1 if gated else _SLOTS, like.inputs)
    expected = reference(x.flatten(0, 1), experts)[:, columns].view(_ROW_PERIOD, _SLOTS, -1)
    return max(
        distance(kernel(x[rows].flatten(0, 1), experts[rows]), expected[rows].flatten(0, 1))
        for rows in trial.row_patterns()
    )


def mixer(experts: int, slots: int, renormalize: bool, trial: Trial) -> float:
    logits, outputs = trial.normal(_ROW_PERIOD, experts), trial.normal(_ROW_PERIOD * slots, 200)

    def run(backend: Backend) -> list[Tensor]:
        kernel = backend.mixer(experts, slots, renormalize)
        chosen, shares = kernel.route(logits)
        residual = torch.ones_like(outputs[:_ROW_PERIOD])
        kernel.add_to(residual, outputs, shares, 0.5)
        return [chosen, shares, residual]

    return _compare(run(trial.backend), run(trial.reference))


def rms_norm(width: int, trial: Trial) -> float:
    norm, x = trial.norm(width), trial.normal(_ROW_PERIOD, width)
    return distance(trial.backend.rms_norm(norm)(x), trial.reference.rms_norm(norm)(x))


def gated_activation(trial: Trial) -> float:
    x = trial.normal(_ROW_PERIOD, 2 * 1031)
    return distance(trial.backend.gated_activation()(x), trial.reference.gated_activation()(x))


def attention(like: AttentionSpec, trial: Trial) -> float:
    windows = _WINDOWS if like.window else [None]
    return max(_attention(replace(like, window=window), trial) for window in windows)


def _attention(like: AttentionSpec, trial: Trial) -> float:
    angles = trial.normal(len(_FIRST) * BLOCK_TOKENS, like.head_dim // 2)
    spec = replace(
        like,
        scale=like.head_dim**-0.5,
        rotary=torch.cat([angles.cos(), angles.sin()], dim=1),
        query_norm=like.query_norm and trial.norm(like.head_dim),
        key_norm=like.key_norm and trial.norm(like.head_dim),
    )
    batches = [_batch(step, trial.backend.device) for step in _ATTENTION_STEPS]
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    inputs = [trial.normal(len(batch.positions), width) for batch in batches]

    def run(backend: Backend) -> list[Tensor]:
        kernel = backend.attention(spec)
        cache = kernel.new_cache(_ATTENTION_BLOCKS)
        cache.view(torch.uint8).fill_(255)  # NaN in every slot that is not written
        return [kernel(x.clone(), batch, cache) for x, batch in zip(inputs, batches, strict=True)]

    return _compare(run(trial.backend), run(trial.reference))


def sampler(tokens: int, trial: Trial) -> float:
    settings = [  # temperature, min_p, top_k, top_p, max_surprise, uniform
        (0.9, 0.0, 0, 1.0, math.inf, 0.7),
        (1.5, 0.01, 20, 1.0, math.inf, 0.8),
        (1.2, 0.0, 0, 0.9, 9.0, 0.6),
    ]
    columns = torch.tensor(settings, device=trial.backend.device).T.contiguous()
    draws = Draws(*columns)._replace(top_k=columns[2].int())
    logits = 4 * trial.normal(len(settings), tokens + 3)
    logits[:, -1] = logits.max() + 1  # the likeliest id is not a token
    targets = trial.normal(len(settings), tokens).argmax(1).int()
    poisoned = logits.clone()
    poisoned[1, -2] = math.nan

    def run(backend: Backend) -> list[Tensor]:
        kernel = backend.sampler(tokens)
        scores = kernel.score(logits, targets, min(3, tokens))
        return [kernel.best(poisoned), *kernel.draw(logits, draws), *scores]

    return _compare(run(trial.backend), run(trial.reference))


def _compare(results: list[Tensor], expected: list[Tensor]) -> float:
    """Floats must be near, and integers equal."""
    return max(
        distance(got, want) if want.is_floating_point() else 0 if got.equal(want) else math.inf
        for got, want in zip(results, expected, strict=True)
    )


def _batch(sequences: list[tuple[list[int], int, int]], device: torch.device) -> Batch:
    fields = (
        [first + row for _, first, rows in sequences for row in range(rows)],
        [index for index, (_, _, rows) in enumerate(sequences) for _ in range(rows)],
        list(accumulate((rows for _, _, rows in sequences), initial=0)),
        [blocks + [0] * (len(_FIRST) - len(blocks)) for blocks, _, _ in sequences],
    )
    return Batch(*(torch.tensor(field, dtype=torch.int32, device=device) for field in fields))
