"""Sampling with temperature, min-p, top-k, top-p and Mirostat, without sorting the logits.

Probabilities are not normalized: the likeliest token has 1. Each filter raises one of two
thresholds: `min_prob` on that probability, or `min_key` on the sort key of the logit. Top-k and
top-p find their threshold by radix selection, four bits at a time.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import INFINITY, LOG2_E
from batchmill.kernels.gpu.logprobs import LAST_ID, NO_TOKEN, load_logits, sort_key
from batchmill.kernels.gpu.rows import program_rows
from batchmill.kernels.ops.sampler import SamplingTensors

LOWEST_KEY = tl.constexpr(-(1 << 31))
DIGITS = tl.constexpr(16)


@triton.jit(
    do_not_specialize=["rows", "tokens"], do_not_specialize_on_alignment=SamplingTensors._fields
)
def sample_kernel(
    logits, chosen, surprises, temperature, min_p, top_k, top_p, max_surprise, uniform,
    rows, width, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SEARCHED: tl.constexpr,
):  # fmt: skip
    row, valid = program_rows(rows, ROWS)
    logits += row * width
    maxima = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, valid, start, width, COLUMNS)
        values = tl.where(values < INFINITY, values, INFINITY)  # NaN counts as +inf
        maxima = tl.maximum(maxima, tl.where(token < tokens, values, -INFINITY))
    row_max = tl.max(maxima, 1, keep_dims=True)
    divisor = tl.load(temperature + row, mask=valid, other=1.0)
    # Without `.value`, Triton 3.8's interpreter would take the quotient for a constexpr.
    scale = tl.maximum(LOG2_E.value / divisor, 1e-37)
    source = (logits, valid, width, tokens, row_max, scale)

    min_prob = tl.minimum(tl.load(min_p + row, mask=valid, other=0.0), 1.0)
    min_key = tl.full((ROWS, 1), LOWEST_KEY, tl.int32)
    count = tl.load(top_k + row, mask=valid, other=0)
    if _any(count > 0):
        found = _select(source, min_prob, min_key, count.to(tl.float32), True, SEARCHED)
        min_key = tl.where(count > 0, found, min_key)
    nucleus = tl.load(top_p + row, mask=valid, other=1.0)
    if _any(nucleus < 1):
        wanted = nucleus * _sum_probs(source, min_prob, min_key, COLUMNS)
        found = tl.minimum(
            _select(source, min_prob, min_key, wanted, False, SEARCHED), sort_key(row_max)
        )
        min_key = tl.where(nucleus < 1, tl.maximum(found, min_key), min_key)
    limit = tl.load(max_surprise + row, mask=valid, other=INFINITY)
    if _any(limit < INFINITY):
        least = _sum_probs(source, min_prob, min_key, COLUMNS) * tl.exp2(-tl.maximum(limit, 0.0))
        min_prob = tl.maximum(min_prob, tl.minimum(least, 1.0))

    total = _sum_probs(source, min_prob, min_key, COLUMNS)
    target = total * tl.load(uniform + row, mask=valid, other=0.0)
    sampled = _token_at(source, min_prob, min_key, target, COLUMNS)
    finite = valid & (tl.abs(row_max) < INFINITY)
    surprise = tl.log2(total) - _log_probs(tl.load(logits + sampled, mask=finite), row_max, scale)
    tl.store(chosen + row, tl.where(finite, sampled, NO_TOKEN), mask=valid)
    tl.store(surprises + row, tl.where(finite, surprise, float("nan")), mask=valid)


@triton.jit
def _any(condition):
    return tl.max(condition.to(tl.int32)) == 1


@triton.jit
def _log_probs(values, row_max, scale):
    """In base 2. The likeliest token gets 0 even if the scale is infinite."""
    return tl.where(values == row_max, 0.0, (values - row_max) * scale)


@triton.jit
def _load_probs(source, min_prob, min_key, start, COLUMNS: tl.constexpr):
    """The ids from `start` on, their sort keys, and their probabilities (0 if filtered out)."""
    logits, valid, width, tokens, row_max, scale = source
    token, values = load_logits(logits, valid, start, width, COLUMNS)
    key, probs = sort_key(values), tl.exp2(_log_probs(values, row_max, scale))
    return (
        token,
        key,
        tl.where((token < tokens) & (key >= min_key) & (probs >= min_prob), probs, 0.0),
    )


@triton.jit
def _sum_probs(source, min_prob, min_key, COLUMNS: tl.constexpr):
    sums = tl.full((min_key.shape[0], COLUMNS), 0, tl.float32)
    for start in range(0, source[2], COLUMNS):
        sums += _load_probs(source, min_prob, min_key, start, COLUMNS)[2]
    return tl.sum(sums, 1, keep_dims=True)


@triton.jit
def _select(source, min_prob, min_key, wanted, COUNT: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest `min_key` that keeps `wanted` probability or, if COUNT, that many tokens."""
    digit = tl.arange(0, DIGITS)[None, :]
    found = tl.full(min_key.shape, 0, tl.int32)  # as unsigned: xor LOWEST_KEY gives a sort key
    for step in range(8):
        shift = 28 - 4 * step
        candidates = (found | digit << shift) ^ LOWEST_KEY
        kept = tl.full((min_key.shape[0], DIGITS, COLUMNS), 0, tl.float32)
        for start in tl.range(0, source[2], COLUMNS, num_stages=4):
            _, key, weight = _load_probs(source, min_prob, min_key, start, COLUMNS)
            if COUNT:
                weight = (weight > 0).to(tl.float32)
            kept += tl.where(key[:, None, :] >= candidates[:, :, None], weight[:, None, :], 0.0)
        enough = tl.sum(kept, 2) >= wanted
        found |= tl.max(tl.where(enough, digit, 0), 1, keep_dims=True) << shift
    return found ^ LOWEST_KEY


@triton.jit
def _token_at(source, min_prob, min_key, target, COLUMNS: tl.constexpr):
    """The first kept token whose cumulative probability passes `target`, or else the last kept."""
    before = tl.full(min_key.shape, 0, tl.float32)
    first = tl.full((min_key.shape[0], COLUMNS), LAST_ID, tl.int32)
    last = tl.full((min_key.shape[0], COLUMNS), 0, tl.int32)
    for start in range(0, source[2], COLUMNS):
        token, _, probs = _load_probs(source, min_prob, min_key, start, COLUMNS)
        reached = (before + tl.cumsum(probs, 1) > target) & (probs > 0)
        first = tl.minimum(first, tl.where(reached, token, LAST_ID))
        last = tl.where(probs > 0, token, last)
        before += tl.sum(probs, 1, keep_dims=True)
    return tl.minimum(tl.min(first, 1, keep_dims=True), tl.max(last, 1, keep_dims=True))
