"""An encoder's kernels: attention and mean pooling over packed sequences, LayerNorm and GELU.

They are batch invariant: tiles are counted from a sequence's first token.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.gpu.launch import INFINITY, LOG2_E, add_product, launch
from batchmill.kernels.gpu.rows import aligned, columns_for, inverse_rms, program_rows
from batchmill.kernels.gpu.tiles import AttentionTile, Card
from batchmill.kernels.ops.encoder import EncoderAttention, PackedSequences
from batchmill.kernels.ops.linear import Linear
from batchmill.kernels.ops.rows import LayerNorm

_WIDEST_HEAD = 128
_POOLED_ROWS = 16  # it orders the sums, so changing it changes an answer's bits


class TritonEncoderAttention:
    def __init__(self, spec: EncoderAttention, card: Card, dtype: torch.dtype) -> None:
        if spec.head_dim > _WIDEST_HEAD:
            raise NotImplementedError(f"a head may have up to {_WIDEST_HEAD} dimensions")
        self._spec = spec
        self._dtype = dtype
        self._tile: AttentionTile = (
            card.float32_attention if dtype == torch.float32 else card.attention
        )

    def __call__(self, qkv: Tensor, sequences: PackedSequences) -> Tensor:
        spec, tile, starts = self._spec, self._tile, sequences.starts
        output = qkv.new_empty(len(qkv), spec.width, dtype=self._dtype)
        launch(
            _encoder_attention_kernel,
            (len(starts) - 1, triton.cdiv(sequences.longest, tile.queries), spec.heads),
            *(aligned(qkv.to(self._dtype)), output, aligned(starts)),
            scale=spec.head_dim**-0.5 * LOG2_E.value,
            WIDTH=spec.width,
            HEAD_DIM=spec.head_dim,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            DIMS=max(16, triton.next_power_of_2(spec.head_dim)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return output


def mean_pool(card: Card, x: Tensor, sequences: PackedSequences) -> Tensor:
    starts, width = aligned(sequences.starts), x.shape[1]
    means, columns = x.new_empty(len(starts) - 1, width), min(columns_for(card, width), 128)
    grid = (len(means), triton.cdiv(width, columns))
    launch(_mean_kernel, grid, aligned(x), means, starts, width, _POOLED_ROWS, columns)
    return means


def layer_norm(card: Card, norm: LayerNorm, x: Tensor) -> Tensor:
    (rows, width), y = x.shape, x.new_empty(x.shape)
    arguments = aligned(x), y, norm.weight, norm.bias, rows, width, norm.eps
    grid = (triton.cdiv(rows, card.rows),)
    launch(_layer_norm_kernel, grid, *arguments, card.rows, triton.next_power_of_2(width))
    return y


@dataclass(frozen=True)
class WithGelu:
    """GELU has a kernel of its own, so that the matmul needs no more variants."""

    linear: Linear
    card: Card

    def __call__(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        rows, width = y.shape
        columns = columns_for(self.card, width)
        grid = (triton.cdiv(rows, self.card.rows), triton.cdiv(width, columns))
        launch(_gelu_kernel, grid, y, rows, width, self.card.rows, columns)
        return y

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> None:
        residual += self(x) * scale


@triton.jit
def _encoder_attention_kernel(
    qkv, output, starts, scale,
    WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    start = tl.load(starts + tl.program_id(0))
    length = tl.load(starts + tl.program_id(0) + 1) - start
    first = tl.program_id(1) * QUERIES
    if first >= length:
        return
    token = first + tl.arange(0, QUERIES)[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    qkv += start.to(tl.int64) * (3 * WIDTH) + tl.program_id(2) * HEAD_DIM
    own = (token < length) & (dim < HEAD_DIM)
    queries = tl.load(qkv + token.to(tl.int64) * (3 * WIDTH) + dim, mask=own, other=0.0)

    highest = tl.full([QUERIES], -INFINITY, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, DIMS], tl.float32)
    for first_key in range(0, length, KEYS):
        key = first_key + tl.arange(0, KEYS)
        places = qkv + key[:, None].to(tl.int64) * (3 * WIDTH) + dim
        inside = (key[:, None] < length) & (dim < HEAD_DIM)
        keys = tl.load(places + WIDTH, mask=inside, other=0.0)
        values = tl.load(places + 2 * WIDTH, mask=inside, other=0.0)
        scores = add_product(tl.zeros([QUERIES, KEYS], tl.float32), queries, tl.trans(keys))
        scores = tl.where(key[None, :] < length, scores * scale, -INFINITY)
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = total * rescale + tl.sum(weights, 1)
        acc = add_product(acc * rescale[:, None], weights.to(values.dtype), values)
        highest = raised
    output += (start.to(tl.int64) + token) * WIDTH + tl.program_id(2) * HEAD_DIM + dim
    tl.store(output, acc / total[:, None], mask=own)


@triton.jit
def _mean_kernel(x, means, starts, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    sequence = tl.program_id(0).to(tl.int64)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(start, end, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < end) & (column[None, :] < width)
        sums += tl.load(x + row * width + column[None, :], mask=inside, other=0.0)
    mean = tl.sum(sums, 0) / (end - start)
    tl.store(means + sequence * width + column, mean, mask=column < width)


@triton.jit(do_not_specialize=["rows"])
def _layer_norm_kernel(
    x, y, weight, bias, rows, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, valid = program_rows(rows, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    values = tl.load(x + row * width + column, mask=inside, other=0.0)
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    normed = centred * inverse_rms(tl.sum(centred * centred, 1)[:, None], width, eps)
    gain = tl.load(weight + column, mask=column < width)
    shift = tl.load(bias + column, mask=column < width)
    tl.store(y + row * width + column, normed * gain + shift, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _gelu_kernel(x, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, valid = program_rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    values = tl.load(x + row * width + column, mask=inside).to(tl.float32)
    result = values * 0.5 * (1 + tl.erf(values * 0.7071067811865476))
    tl.store(x + row * width + column, result, mask=inside)
