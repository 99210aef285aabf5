"""The causal convolution and the recurrence. Prompts and decoding run the same code."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.gpu.launch import INFINITY, INTERPRETED, launch
from batchmill.kernels.gpu.rows import aligned, columns_for, floats_on, program_rows
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.ops import recurrent
from batchmill.kernels.ops.recurrent import Convolution, Recurrence, RecurrentMetadata

L2_EPS = tl.constexpr(recurrent.L2_EPS)
STATE_TILE = 4096  # floats of state in one program's registers
CONVOLVED_COLUMNS = 1024
_METADATA = ["positions", "sequence_of_row", "first_rows", "slots"]


def _metadata(batch: RecurrentMetadata) -> list[Tensor]:
    columns = batch.positions, batch.sequence_of_row, batch.first_rows, batch.state_slots
    return [column.contiguous() for column in columns]


class TritonConvolution:
    def __init__(self, spec: Convolution, card: Card, device: torch.device) -> None:
        self._spec = spec
        self._card = card
        self._device = device
        self._weights = floats_on(device, spec.weight), floats_on(device, spec.bias)

    def new_cache(self, slots: int) -> Tensor:
        taps, channels = self._spec.weight.shape
        return torch.empty(slots, taps - 1, channels, device=self._device)

    def __call__(self, x: Tensor, batch: RecurrentMetadata, cache: Tensor) -> Tensor:
        (rows, width), y = x.shape, cache.new_empty(x.shape)
        columns = min(columns_for(self._card, width), CONVOLVED_COLUMNS)
        launch(
            _convolution_kernel,
            (triton.cdiv(rows, self._card.rows), triton.cdiv(width, columns)),
            *(aligned(x), y, cache, *self._weights, *_metadata(batch), rows, width),
            TAPS=len(self._spec.weight),
            SILU=self._spec.silu,
            ROWS=self._card.rows,
            COLUMNS=columns,
        )
        return y


class TritonRecurrence:
    def __init__(self, spec: Recurrence, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self._by_head = [floats_on(device, t) for t in (spec.rates, spec.step_bias, spec.skip)]
        self._keys = triton.next_power_of_2(spec.key_dim)
        self._values = min(triton.next_power_of_2(spec.value_dim), max(1, STATE_TILE // self._keys))
        # The interpreter's time goes by the number of programs, so there one takes every head.
        self._heads = triton.next_power_of_2(spec.value_heads) if INTERPRETED else 1

    def new_cache(self, slots: int) -> Tensor:
        spec = self._spec
        shape = slots, spec.value_heads, spec.value_dim, spec.key_dim
        return torch.empty(shape, device=self._device)

    def __call__(self, x: Tensor, batch: RecurrentMetadata, cache: Tensor) -> Tensor:
        spec, y = self._spec, cache.new_zeros(len(x), self._spec.outputs)
        positions, _, first_rows, slots = _metadata(batch)
        parts = (
            triton.cdiv(spec.value_heads, self._heads),
            triton.cdiv(spec.value_dim, self._values),
        )
        launch(
            _recurrence_kernel,
            (len(slots), *parts),
            *(aligned(x), y, cache, *self._by_head, positions, first_rows, slots),
            *map(float, (*spec.step_limits, spec.key_dim**-0.5)),
            INPUTS=spec.inputs,
            KEY_HEADS=spec.key_heads,
            VALUE_HEADS=spec.value_heads,
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            HEADS=self._heads,
            VALUES=self._values,
            KEYS=self._keys,
        )
        return y


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=_METADATA)
def _convolution_kernel(
    x, y, cache, weight, bias, positions, sequence_of_row, first_rows, slots, rows, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A slot holds the inputs of the last TAPS - 1 tokens, the oldest first."""
    row, valid = program_rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position = tl.load(positions + row, mask=valid, other=-1)
    sequence = tl.load(sequence_of_row + row, mask=valid, other=0)
    first, end = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1)
    old = tl.load(slots + 2 * sequence).to(tl.int64) * (TAPS - 1) + row - first
    new = tl.load(slots + 2 * sequence + 1).to(tl.int64) * (TAPS - 1)
    active = (position >= 0) & (column < width)
    total = tl.load(bias + column + 0 * row, mask=active, other=0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_step = row - back >= first
        values = tl.load(x + (row - back) * width + column, mask=active & in_step, other=0.0)
        is_kept = active & ~in_step & (position >= back)
        kept = tl.load(cache + (old + tap) * width + column, mask=is_kept, other=0.0)
        values = tl.where(in_step, values.to(tl.float32), kept)
        total += values * tl.load(weight + tap * width + column, mask=column < width, other=0.0)
        if tap > 0:
            is_last = active & (row == end - 1)
            tl.store(cache + (new + tap - 1) * width + column, values, mask=is_last)
    if SILU:
        total /= 1 + tl.exp(-total)
    tl.store(y + row * width + column, total, mask=valid & (column < width))


@triton.jit(do_not_specialize_on_alignment=["positions", "first_rows", "slots"])
def _recurrence_kernel(
    x, y, cache, rates, step_bias, skip, positions, first_rows, slots,
    least_step, most_step, query_scale,
    INPUTS: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, VALUES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program keeps [HEADS, VALUES, KEYS] of one sequence's transposed state in registers."""
    sequence = tl.program_id(0)
    first, end = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1)
    if first >= end:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    value_dim = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :, None]
    key_dim = tl.arange(0, KEYS)[None, None, :]
    has_head = head < VALUE_HEADS
    has_value, has_key = has_head & (value_dim < VALUE_DIM), has_head & (key_dim < KEY_DIM)
    output = head * VALUE_DIM + value_dim
    query_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dim
    values_start = 2 * KEY_HEADS * KEY_DIM
    gate_at = values_start + VALUE_HEADS * VALUE_DIM + head

    slot_floats = VALUE_HEADS * VALUE_DIM * KEY_DIM
    old = cache + tl.load(slots + 2 * sequence).to(tl.int64) * slot_floats
    new = cache + tl.load(slots + 2 * sequence + 1).to(tl.int64) * slot_floats
    continues = has_value & (key_dim < tl.where(tl.load(positions + first) > 0, KEY_DIM, 0))
    state = tl.load(old + output * KEY_DIM + key_dim, mask=continues, other=0.0)
    rate = tl.load(rates + head, mask=has_head, other=0.0)
    bias = tl.load(step_bias + head, mask=has_head, other=0.0)
    x += first.to(tl.int64) * INPUTS
    y += first.to(tl.int64) * (VALUE_HEADS * VALUE_DIM)
    for _ in range(first, end):
        query = tl.load(x + query_at, mask=has_key, other=0.0)
        key = tl.load(x + KEY_HEADS * KEY_DIM + query_at, mask=has_key, other=0.0)
        value = tl.load(x + values_start + output, mask=has_value, other=0.0)
        step = _softplus(tl.load(x + gate_at, mask=has_head, other=0.0) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
        state *= tl.exp(-rate * step)
        if skip is None:
            query, key = query * (_inverse_length(query) * query_scale), key * _inverse_length(key)
            beta = 1 / (1 + tl.exp(-tl.load(x + gate_at + VALUE_HEADS, mask=has_head, other=0.0)))
            state += key * ((value - tl.sum(state * key, 2, keep_dims=True)) * beta)
            result = tl.sum(state * query, 2, keep_dims=True)
        else:
            state += key * (value * step)
            result = tl.sum(state * query, 2, keep_dims=True)
            result += value * tl.load(skip + head, mask=has_head, other=0.0)
        tl.store(y + output, result, mask=has_value)
        x += INPUTS
        y += VALUE_HEADS * VALUE_DIM
    tl.store(new + output * KEY_DIM + key_dim, state, mask=has_value & has_key)


@triton.jit
def _softplus(x):
    """Trained steps are often near 0.001, where log(1 + exp(x)) would lose most of its digits."""
    power = tl.exp(x)
    series = power * (1 - power * (1 / 2 - power * (1 / 3 - power / 4)))
    return tl.where(x > 20, x, tl.where(x < -3.5, series, tl.log(1 + power)))


@triton.jit
def _inverse_length(x):
    squares = tl.sum(x * x, 2, keep_dims=True)
    return tl.where(squares < INFINITY, tl.rsqrt(squares + L2_EPS), float("nan"))
