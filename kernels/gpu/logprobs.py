"""Argmax and top log-probabilities for each row of logits."""

import triton
import triton.language as tl

from batchmill.kernels import interface
from batchmill.kernels.gpu.launch import INFINITY
from batchmill.kernels.gpu.rows import program_rows

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
HIGHEST_RANK = tl.constexpr((1 << 63) - 1)
LAST_ID = tl.constexpr((1 << 31) - 1)


@triton.jit
def load_logits(logits, valid, start, count, COLUMNS: tl.constexpr):
    """The ids from `start` on, and their logits. Ids from `count` on get -inf."""
    token = start + tl.arange(0, COLUMNS)[None, :]
    return token, tl.load(logits + token, mask=valid & (token < count), other=-INFINITY)


@triton.jit
def sort_key(values):
    """An int32 that sorts as the float does."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _rank(token, values, tokens):
    """An int64 that is greater for a likelier token, or for a lower id on a tie."""
    rank = sort_key(values).to(tl.int64) << 32 | (token ^ LAST_ID).to(tl.int64)
    return tl.where(token < tokens, rank, -HIGHEST_RANK)


@triton.jit
def _token_of(rank):
    return rank.to(tl.int32) ^ LAST_ID


@triton.jit(do_not_specialize=["rows", "tokens"])
def argmax_kernel(logits, chosen, rows, width, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, valid = program_rows(rows, ROWS)
    logits += row * width
    best = tl.full((ROWS, COLUMNS), -HIGHEST_RANK, tl.int64)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, valid, start, width, COLUMNS)
        finite = (tl.abs(values) < INFINITY) | (token >= width)
        best = tl.maximum(best, tl.where(finite, _rank(token, values, tokens), HIGHEST_RANK))
    top = tl.max(best, 1, keep_dims=True)
    tl.store(chosen + row, tl.where(top == HIGHEST_RANK, NO_TOKEN, _token_of(top)), mask=valid)


@triton.jit(
    do_not_specialize=["rows", "tokens", "top"],
    do_not_specialize_on_alignment=["targets"],
)
def logprobs_kernel(
    logits, targets, logprobs, top_ids, top_logprobs, rows, width, tokens, top,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    logits += row * width
    maxima = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, valid, start, width, COLUMNS)
        finite = (tl.abs(values) < INFINITY) | (token >= width)
        maxima = tl.maximum(maxima, tl.where(finite, values, INFINITY))
    row_max = tl.max(maxima, 1, keep_dims=True)
    exp_sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, valid, start, width, COLUMNS)
        exp_sums += tl.exp(values - row_max)
    log_sum = tl.where(
        row_max < INFINITY, tl.log(tl.sum(exp_sums, 1, keep_dims=True)), float("nan")
    )

    target = tl.load(targets + row, mask=valid, other=0)
    tl.store(logprobs + row, tl.load(logits + target, mask=valid) - row_max - log_sum, mask=valid)
    previous = tl.full((ROWS, 1), HIGHEST_RANK, tl.int64)
    for index in range(top):
        best = tl.full((ROWS, COLUMNS), -HIGHEST_RANK, tl.int64)
        for start in range(0, width, COLUMNS):
            token, values = load_logits(logits, valid, start, width, COLUMNS)
            rank = _rank(token, tl.where(values < INFINITY, values, INFINITY), tokens)
            best = tl.maximum(best, tl.where(rank < previous, rank, -HIGHEST_RANK))
        previous = tl.max(best, 1, keep_dims=True)
        listed = _token_of(previous)
        logprob = tl.load(logits + listed, mask=valid) - row_max - log_sum
        tl.store(top_ids + row * top + index, listed, mask=valid)
        tl.store(top_logprobs + row * top + index, logprob, mask=valid)
