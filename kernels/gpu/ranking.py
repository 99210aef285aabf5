"""The likeliest tokens of each row of logits, and their log-probabilities."""

import triton
import triton.language as tl

from batchmill.kernels import interface
from batchmill.kernels.gpu.launch import INFINITY
from batchmill.kernels.gpu.rows import program_rows

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
HIGHEST_RANK = tl.constexpr((1 << 63) - 1)
LAST_ID = tl.constexpr((1 << 31) - 1)


@triton.jit
def load_logits(logits, real, start, count, COLUMNS: tl.constexpr):
    """The ids from `start` on, and their logits. From `count` on, those are -inf."""
    token = start + tl.arange(0, COLUMNS)[None, :]
    return token, tl.load(logits + token, mask=real & (token < count), other=-INFINITY)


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
def best_kernel(logits, chosen, rows, width, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, real = program_rows(rows, ROWS)
    logits += row * width
    best = tl.full((ROWS, COLUMNS), -HIGHEST_RANK, tl.int64)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, real, start, width, COLUMNS)
        sound = (tl.abs(values) < INFINITY) | (token >= width)
        best = tl.maximum(best, tl.where(sound, _rank(token, values, tokens), HIGHEST_RANK))
    winner = tl.max(best, 1, keep_dims=True)
    tl.store(chosen + row, tl.where(winner == HIGHEST_RANK, NO_TOKEN, _token_of(winner)), mask=real)


@triton.jit(
    do_not_specialize=["rows", "tokens", "top"],
    do_not_specialize_on_alignment=["targets"],
)
def score_kernel(
    logits, targets, logprobs, top_ids, top_logprobs, rows, width, tokens, top,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, real = program_rows(rows, ROWS)
    logits += row * width
    peaks = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, real, start, width, COLUMNS)
        sound = (tl.abs(values) < INFINITY) | (token >= width)
        peaks = tl.maximum(peaks, tl.where(sound, values, INFINITY))
    peak = tl.max(peaks, 1, keep_dims=True)
    odds = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, real, start, width, COLUMNS)
        odds += tl.exp(values - peak)
    log_total = tl.where(peak < INFINITY, tl.log(tl.sum(odds, 1, keep_dims=True)), float("nan"))

    target = tl.load(targets + row, mask=real, other=0)
    tl.store(logprobs + row, tl.load(logits + target, mask=real) - peak - log_total, mask=real)
    previous = tl.full((ROWS, 1), HIGHEST_RANK, tl.int64)
    for place in range(top):
        best = tl.full((ROWS, COLUMNS), -HIGHEST_RANK, tl.int64)
        for start in range(0, width, COLUMNS):
            token, values = load_logits(logits, real, start, width, COLUMNS)
            rank = _rank(token, tl.where(values < INFINITY, values, INFINITY), tokens)
            best = tl.maximum(best, tl.where(rank < previous, rank, -HIGHEST_RANK))
        previous = tl.max(best, 1, keep_dims=True)
        listed = _token_of(previous)
        logprob = tl.load(logits + listed, mask=real) - peak - log_total
        tl.store(top_ids + row * top + place, listed, mask=real)
        tl.store(top_logprobs + row * top + place, logprob, mask=real)
