"""Sampling with temperature, min-p, top-k, top-p and Mirostat, without sorting the logits.

Probabilities are not normalized: the likeliest token has 1. Each filter raises one of two
thresholds: `min_prob` on that probability, or `min_logit`.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import INFINITY, LOG2_E
from batchmill.kernels.gpu.logprobs import LAST_ID, NO_TOKEN, load_logits
from batchmill.kernels.gpu.rows import program_rows
from batchmill.kernels.gpu.thresholds import any_of, find_threshold, gather, log_probs
from batchmill.kernels.ops.sampler import SamplingTensors


@triton.jit(
    do_not_specialize=["rows", "tokens", "depth"],
    do_not_specialize_on_alignment=SamplingTensors._fields,
)
def sample_kernel(
    logits, lists, chosen, surprises, temperature, min_p, top_k, top_p, max_surprise, uniform,
    rows, width, tokens, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """`lists` has `depth` times LANES floats for each row. CHUNKS times COLUMNS covers a row."""
    row, valid = program_rows(rows, ROWS)
    logits += row * width
    min_logit, row_max = _extremes(logits, valid, width, tokens, COLUMNS)
    finite = valid & (tl.abs(row_max) < INFINITY)
    divisor = tl.load(temperature + row, mask=valid, other=1.0)
    # Without `.value`, Triton 3.8's interpreter would take the quotient for a constexpr.
    scale = tl.maximum(LOG2_E.value / divisor, 1e-37)
    min_prob = tl.minimum(tl.load(min_p + row, mask=valid, other=0.0), 1.0)

    count = tl.load(top_k + row, mask=finite, other=0)
    nucleus = tl.load(top_p + row, mask=finite, other=1.0)
    listed = (logits, tl.full((ROWS, 1), tokens, tl.int32))
    scratch, weighing = (lists + row * depth * LANES, depth), (row_max, scale, min_prob)
    by_count, by_share, count = count > 0, nucleus < 1, count.to(tl.float32)
    min_logit = find_threshold(
        listed, scratch, min_logit, row_max, by_count, count, weighing, True, LANES
    )
    kept = gather(logits, listed[1], scratch, min_logit, INFINITY, by_count & by_share, LANES)
    min_logit = find_threshold(
        (kept[0], kept[1]), scratch, min_logit, row_max, by_share, nucleus, weighing, False, LANES
    )

    source = (logits, finite, width, tokens, row_max, scale, min_logit)
    sums = _sum_chunks(source, min_prob, COLUMNS, CHUNKS)
    limit = tl.load(max_surprise + row, mask=valid, other=INFINITY)
    if any_of(limit < INFINITY):
        least = tl.sum(sums, 1, keep_dims=True) * tl.exp2(-tl.maximum(limit, 0.0))
        min_prob = tl.maximum(min_prob, tl.minimum(least, 1.0))
        sums = _sum_chunks(source, min_prob, COLUMNS, CHUNKS)

    total = tl.sum(sums, 1, keep_dims=True)
    chunk, rest = _reach(sums, total * tl.load(uniform + row, mask=valid, other=0.0))
    sampled = chunk * COLUMNS
    sampled += _reach(_load_probs(source, min_prob, sampled, COLUMNS), rest)[0]
    surprise = tl.log2(total) - log_probs(tl.load(logits + sampled, mask=finite), row_max, scale)
    tl.store(chosen + row, tl.where(finite, sampled, NO_TOKEN), mask=valid)
    tl.store(surprises + row, tl.where(finite, surprise, float("nan")), mask=valid)


@triton.jit
def _extremes(logits, valid, width, tokens, COLUMNS: tl.constexpr):
    """The least logit that is not banned, and the greatest. NaN counts as +inf."""
    minima = tl.full((valid.shape[0], COLUMNS), INFINITY, tl.float32)
    maxima = tl.full((valid.shape[0], COLUMNS), -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, valid, start, width, COLUMNS)
        values = tl.where(token < tokens, tl.where(values < INFINITY, values, INFINITY), -INFINITY)
        minima = tl.minimum(minima, tl.where(values > -INFINITY, values, INFINITY))
        maxima = tl.maximum(maxima, values)
    return tl.min(minima, 1, keep_dims=True), tl.max(maxima, 1, keep_dims=True)


@triton.jit
def _load_probs(source, min_prob, start, COLUMNS: tl.constexpr):
    """Those of the ids from `start` on; 0 if filtered out."""
    logits, valid, width, tokens, row_max, scale, min_logit = source
    token, values = load_logits(logits, valid, start, width, COLUMNS)
    probs = tl.exp2(log_probs(values, row_max, scale))
    return tl.where((token < tokens) & (values >= min_logit) & (probs >= min_prob), probs, 0.0)


@triton.jit
def _sum_chunks(source, min_prob, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr):
    """The probability of each chunk of COLUMNS tokens."""
    sums = tl.full((min_prob.shape[0], CHUNKS), 0, tl.float32)
    for start in tl.range(0, source[2], COLUMNS, num_stages=3):
        total = tl.sum(_load_probs(source, min_prob, start, COLUMNS), 1, keep_dims=True)
        sums = tl.where(tl.arange(0, CHUNKS)[None, :] * COLUMNS == start, total, sums)
    return sums


@triton.jit
def _reach(probs, target):
    """The first place whose cumulative probability passes `target`, or else the last that has any
    probability; and how much of the target is left for that place."""
    place = tl.arange(0, probs.shape[1])[None, :]
    reached = (tl.cumsum(probs, 1) > target) & (probs > 0)
    first = tl.min(tl.where(reached, place, LAST_ID), 1, keep_dims=True)
    found = tl.minimum(first, tl.max(tl.where(probs > 0, place, 0), 1, keep_dims=True))
    return found, target - tl.sum(tl.where(place < found, probs, 0.0), 1, keep_dims=True)
