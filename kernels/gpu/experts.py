"""Routing tokens to experts, sorting them by expert, and summing what the experts return."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.gpu.launch import INFINITY, launch
from batchmill.kernels.gpu.rows import aligned, columns_for, floats_on, program_rows
from batchmill.kernels.gpu.tiles import Card
from batchmill.kernels.ops import router

SORTED_AT_ONCE = 2048
TINY = tl.constexpr(router.TINY)


def sort_pairs(expert_of_pair: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Sort (token, slot) pairs by expert: their indices, and each expert's offset among them."""
    sorted_pairs = torch.empty_like(expert_of_pair)
    first_pairs = expert_of_pair.new_empty(experts + 1)
    arguments = (expert_of_pair, sorted_pairs, first_pairs, len(expert_of_pair), SORTED_AT_ONCE)
    launch(_sort_kernel, (experts,), *arguments, num_warps=8)
    return sorted_pairs, first_pairs


class TritonRouter:
    def __init__(self, spec: router.RouterSpec, card: Card, device: torch.device) -> None:
        self._slots = spec.slots
        self._renormalize = spec.renormalize
        self._bias = floats_on(device, spec.sigmoid_bias)
        self._card = card

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        chosen = logits.new_empty(rows, self._slots, dtype=torch.int32)
        routing_weights = logits.new_empty(rows, self._slots)
        padded = triton.next_power_of_2(experts)
        tokens = max(1, self._card.vectors * 256 // max(padded, 256))  # as registers allow
        launch(
            _route_kernel,
            (triton.cdiv(rows, tokens),),
            *(aligned(logits), self._bias, chosen, routing_weights, rows, experts, self._slots),
            RENORMALIZE=self._renormalize,
            ROWS=tokens,
            EXPERTS=padded,
        )
        return chosen, routing_weights

    def add_to(
        self, residual: Tensor, outputs: Tensor, routing_weights: Tensor, scale: float = 1.0
    ) -> None:
        rows, width = residual.shape
        columns = columns_for(self._card, width)
        launch(
            _weighted_sum_kernel,
            (triton.cdiv(rows, self._card.rows), triton.cdiv(width, columns)),
            *(residual, aligned(outputs), aligned(routing_weights), rows, width, float(scale)),
            SLOTS=self._slots,
            ROWS=self._card.rows,
            COLUMNS=columns,
            num_warps=8,
        )


@triton.jit(do_not_specialize=["pairs"])
def _sort_kernel(expert_of_pair, sorted_pairs, first_pairs, pairs, PAIRS: tl.constexpr):
    """A counting sort. Each program counts the pairs of earlier experts, then writes its own."""
    expert = tl.program_id(0)
    earlier = tl.full((PAIRS,), 0, tl.int32)
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        choice = tl.load(expert_of_pair + pair, mask=pair < pairs, other=expert)
        earlier += (choice < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        mine = tl.load(expert_of_pair + pair, mask=pair < pairs, other=-1) == expert
        tl.store(sorted_pairs + end + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mask=mine)
        end += tl.sum(mine.to(tl.int32), 0)
    tl.store(first_pairs, 0, mask=expert == 0)
    tl.store(first_pairs + expert + 1, end)


@triton.jit(do_not_specialize=["rows"])
def _route_kernel(
    logits, sigmoid_bias, chosen, routing_weights, rows, experts, slots,
    RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    expert = tl.arange(0, EXPERTS)[None, :]
    exists = expert < experts
    values = tl.load(logits + row * experts + expert, mask=valid & exists, other=0.0)
    finite = tl.min((tl.abs(values) < INFINITY).to(tl.int32), 1, keep_dims=True) == 1
    values = tl.where(exists, tl.where(finite, values, 0.0), -INFINITY)
    if sigmoid_bias is None:
        probs = tl.exp(values - tl.max(values, 1, keep_dims=True))
    else:
        probs = 1 / (1 + tl.exp(-values))
        values = probs + tl.load(sigmoid_bias + expert, mask=exists, other=-INFINITY)

    slot = tl.full((ROWS, EXPERTS), -1, tl.int32)
    for turn in range(slots):
        tied = values == tl.max(values, 1, keep_dims=True)
        taken = expert == tl.min(tl.where(tied, expert, EXPERTS), 1, keep_dims=True)
        slot = tl.where(taken, turn, slot)
        values = tl.where(taken, -INFINITY, values)
    if RENORMALIZE:
        probs = tl.where(slot >= 0, probs, 0.0)
    if RENORMALIZE or sigmoid_bias is None:
        probs /= tl.sum(probs, 1, keep_dims=True) + TINY
    weight = tl.where(finite, probs, float("nan"))
    tl.store(chosen + row * slots + slot, expert, mask=valid & (slot >= 0))
    tl.store(routing_weights + row * slots + slot, weight, mask=valid & (slot >= 0))


@triton.jit(do_not_specialize=["rows"])
def _weighted_sum_kernel(
    residual, outputs, routing_weights, rows, width, scale,
    SLOTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = valid & (column < width)
    acc = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = row * SLOTS + slot
        output = tl.load(outputs + pair * width + column, mask=inside).to(tl.float32)
        acc += output * tl.load(routing_weights + pair, mask=valid)
    residual += row * width + column
    tl.store(residual, tl.load(residual, mask=inside) + acc * scale, mask=inside)
