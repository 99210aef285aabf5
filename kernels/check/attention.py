"""The trial of attention: the same sequences, cut into steps in two ways."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import Trial, trial_of
from batchmill.kernels.interface import BLOCK_TOKENS, Backend
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec
from batchmill.kernels.ops.rows import Norm

_PREFIX = 4 * BLOCK_TOKENS
_TABLE_WIDTH = 5
_BLOCKS = 12
_WINDOWS = (45, 1000)  # one hides whole tiles of keys, and one leaves them whole
# Rounding a head to int8 adds noise of 0.6% of its size, and up to 0.8% for the widest. Queries,
# keys, weights and values each add that once, so 1.6% in all. A short step's worst error is more.
_INT8_CACHE_TOLERANCE = 0.04

# Each sequence's tokens, as rows of the sample. The first three start alike.
_FIRST = [*range(_PREFIX + 9)]
_SECOND = [*range(_PREFIX), *range(_PREFIX + 9, _PREFIX + 15)]
_THIRD = [*range(_PREFIX), *range(_PREFIX + 15, _PREFIX + 17)]
_SHORT = [*range(_PREFIX + 17, _PREFIX + 21)]
_PADDING = _PREFIX + 21  # the last row


class _Chunk(NamedTuple):
    tokens: list[int]
    blocks: list[int]
    start: int
    end: int


class _Step(NamedTuple):
    chunks: list[_Chunk]
    padding: int = 0  # rows, and as many sequences


_first = partial(_Chunk, _FIRST, [5, 1, 3, 0, 2])
_second = partial(_Chunk, _SECOND, [5, 1, 3, 0, 4])
_third = partial(_Chunk, _THIRD, [5, 1, 3, 0, 6])
_short = partial(_Chunk, _SHORT, [7])
_second_alone = partial(_Chunk, _SECOND, [11, 9, 8, 10, 4])

# A prefill; a mixed step in which two more sequences share its blocks; and a padded decode step.
_MIXED = [
    _first(_PREFIX + 7, _PREFIX + 8),
    _second(_PREFIX, _PREFIX + 5),
    _third(_PREFIX, _PREFIX + 1),
    _short(0, 3),
]
_DECODE = [chunk._replace(start=chunk.end, end=chunk.end + 1) for chunk in _MIXED]
_SHARING = (_Step([_first(0, _PREFIX + 7)]), _Step(_MIXED), _Step(_DECODE, padding=2))
# Nothing is shared. What was decoded above is prefilled, and one prefill is cut round a decode.
_SEPARATE = (
    _Step([_short(0, 4), _first(0, 70), _second_alone(0, _PREFIX + 6)]),
    _Step([_first(70, 71)]),
    _Step([_first(71, _PREFIX + 9)]),
)


def _examples() -> list[AttentionSpec]:
    plain, norm = AttentionSpec(4, 2, 64, 1.0, torch.zeros(1, 64)), Norm(torch.ones(64), 1e-5)
    normed = replace(plain, window=64, query_norm=norm, key_norm=norm)
    partial_rope = replace(plain, rotary=torch.zeros(1, 16), rotary_dim=16, sinks=torch.zeros(4))
    reader = replace(partial_rope, value_norm=norm, reads_only=True)
    return [plain, normed, reader, replace(plain, int8_cache=True)]


@trial_of(AttentionSpec, _examples)
def attention(like: AttentionSpec, trial: Trial) -> None:
    trial.allow_rounding()
    if like.int8_cache:
        trial.tolerance = _INT8_CACHE_TOLERANCE
    for window in _WINDOWS if like.window else [None]:
        _attention(replace(like, window=window), trial)


def _attention(like: AttentionSpec, trial: Trial) -> None:
    rotary = None
    if like.rotary is not None:
        angles = trial.normal(_TABLE_WIDTH * BLOCK_TOKENS, like.rotary.shape[1] // 2)
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    spec = replace(
        like,
        scale=like.head_dim**-0.5,
        rotary=rotary,
        query_norm=like.query_norm and trial.norm(like.head_dim),
        key_norm=like.key_norm and trial.norm(like.head_dim),
        value_norm=like.value_norm and trial.norm(like.head_dim),
        sinks=None if like.sinks is None else 2 + trial.normal(like.heads),
    )
    for qkv in trial.activations(_PADDING + 1, (spec.heads + 2 * spec.kv_heads) * spec.head_dim):
        runs = (_run(trial.backend, spec, qkv, steps) for steps in (_SHARING, _SEPARATE))
        trial.comparison.add(chain(*runs), partial(_expected, trial.reference, spec, qkv))


def _expected(reference: Backend, spec: AttentionSpec, qkv: Tensor) -> list[Tensor]:
    """From a cache that is not rounded, so that the error is the kernel's alone."""
    spec = replace(spec, int8_cache=False)
    outputs = torch.empty(len(qkv), spec.heads * spec.head_dim, device=qkv.device)
    for sources, (results,) in _run(reference, spec, qkv, _SHARING):
        outputs[sources] = results
    return [outputs]


def _run(
    backend: Backend, spec: AttentionSpec, qkv: Tensor, steps: Sequence[_Step]
) -> Iterator[Run]:
    kernel = backend.make(replace(spec, reads_only=False))
    reader = backend.make(spec) if spec.reads_only else None
    cache = kernel.new_cache(_BLOCKS)
    cache.view(torch.uint8).fill_(255)  # NaN in every slot that is not written
    for step in steps:
        tokens = [token for c in step.chunks for token in c.tokens[c.start : c.end]]
        sources = torch.tensor(tokens + [_PADDING] * step.padding, device=qkv.device)
        batch = _batch(step, qkv.device)
        output = kernel(qkv[sources], batch, cache)
        if reader:
            output = reader(qkv[sources, : spec.qkv_width].contiguous(), batch, cache)
        yield Run(sources, [output])


def _batch(step: _Step, device: torch.device) -> AttentionMetadata:
    chunks, padding = step
    counts = [chunk.end - chunk.start for chunk in chunks]
    tables = [chunk.blocks for chunk in chunks] + [[]] * padding
    fields = (
        [position for c in chunks for position in range(c.start, c.end)] + [-1] * padding,
        [index for index, count in enumerate(counts) for _ in range(count)] + [0] * padding,
        list(accumulate(counts + [0] * padding, initial=0)),
        [blocks + [0] * (_TABLE_WIDTH - len(blocks)) for blocks in tables],
    )
    tensors = (torch.tensor(field, dtype=torch.int32, device=device) for field in fields)
    return AttentionMetadata(*tensors)
