"""Drawing a token from filtered logits, with no sort.

Each filter only raises a threshold: `floor`, on a token's odds against the best token's, or `bar`,
on the sort key of its logit. Top-k and top-p find theirs four bits at a time.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import INFINITY, LOG2_E
from batchmill.kernels.gpu.ranking import LAST_ID, NO_TOKEN, load_logits, sort_key
from batchmill.kernels.gpu.rows import program_rows
from batchmill.kernels.interface import Draws

NO_BAR = tl.constexpr(-(1 << 31))
DIGITS = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows", "tokens"], do_not_specialize_on_alignment=Draws._fields)
def draw_kernel(
    logits, chosen, surprises, temperature, min_p, top_k, top_p, max_surprise, uniform,
    rows, width, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SEARCHED: tl.constexpr,
):  # fmt: skip
    row, real = program_rows(rows, ROWS)
    logits += row * width
    peaks = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        token, values = load_logits(logits, real, start, width, COLUMNS)
        values = tl.where(values < INFINITY, values, INFINITY)  # NaN too
        peaks = tl.maximum(peaks, tl.where(token < tokens, values, -INFINITY))
    peak = tl.max(peaks, 1, keep_dims=True)
    heat = tl.load(temperature + row, mask=real, other=1.0)
    # To Triton 3.8's interpreter, a constexpr over a tensor would be a constexpr.
    sharpness = tl.maximum(LOG2_E.value / heat, 1e-37)
    source = (logits, real, width, tokens, peak, sharpness)

    floor = tl.minimum(tl.load(min_p + row, mask=real, other=0.0), 1.0)
    bar = tl.full((ROWS, 1), NO_BAR, tl.int32)
    count = tl.load(top_k + row, mask=real, other=0)
    if _any(count > 0):
        found = _search(source, floor, bar, count.to(tl.float32), True, SEARCHED)
        bar = tl.where(count > 0, found, bar)
    share = tl.load(top_p + row, mask=real, other=1.0)
    if _any(share < 1):
        wanted = share * _total(source, floor, bar, COLUMNS)
        found = tl.minimum(_search(source, floor, bar, wanted, False, SEARCHED), sort_key(peak))
        bar = tl.where(share < 1, tl.maximum(found, bar), bar)
    limit = tl.load(max_surprise + row, mask=real, other=INFINITY)
    if _any(limit < INFINITY):
        least = _total(source, floor, bar, COLUMNS) * tl.exp2(-tl.maximum(limit, 0.0))
        floor = tl.maximum(floor, tl.minimum(least, 1.0))

    total = _total(source, floor, bar, COLUMNS)
    point = total * tl.load(uniform + row, mask=real, other=0.0)
    drawn = _token_at(source, floor, bar, point, COLUMNS)
    sound = real & (tl.abs(peak) < INFINITY)
    surprise = tl.log2(total) - _log_odds(tl.load(logits + drawn, mask=sound), peak, sharpness)
    tl.store(chosen + row, tl.where(sound, drawn, NO_TOKEN), mask=real)
    tl.store(surprises + row, tl.where(sound, surprise, float("nan")), mask=real)


@triton.jit
def _any(condition):
    return tl.max(condition.to(tl.int32)) == 1


@triton.jit
def _log_odds(values, peak, sharpness):
    return tl.where(values == peak, 0.0, (values - peak) * sharpness)  # even if that is infinite


@triton.jit
def _load_odds(source, floor, bar, start, COLUMNS: tl.constexpr):
    """The ids from `start` on, their sort keys, and their odds: 0 for those filtered out."""
    logits, real, width, tokens, peak, sharpness = source
    token, values = load_logits(logits, real, start, width, COLUMNS)
    key, odds = sort_key(values), tl.exp2(_log_odds(values, peak, sharpness))
    return token, key, tl.where((token < tokens) & (key >= bar) & (odds >= floor), odds, 0.0)


@triton.jit
def _total(source, floor, bar, COLUMNS: tl.constexpr):
    sums = tl.full((bar.shape[0], COLUMNS), 0, tl.float32)
    for start in range(0, source[2], COLUMNS):
        sums += _load_odds(source, floor, bar, start, COLUMNS)[2]
    return tl.sum(sums, 1, keep_dims=True)


@triton.jit
def _search(source, floor, bar, wanted, COUNT: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest bar that keeps `wanted` of the odds or, if COUNT, that many tokens."""
    digit = tl.arange(0, DIGITS)[None, :]
    found = tl.full(bar.shape, 0, tl.int32)  # as unsigned: xor NO_BAR makes it a sort key
    for step in range(8):
        shift = 28 - 4 * step
        trials = (found | digit << shift) ^ NO_BAR
        kept = tl.full((bar.shape[0], DIGITS, COLUMNS), 0, tl.float32)
        for start in tl.range(0, source[2], COLUMNS, num_stages=4):
            _, key, weight = _load_odds(source, floor, bar, start, COLUMNS)
            if COUNT:
                weight = (weight > 0).to(tl.float32)
            kept += tl.where(key[:, None, :] >= trials[:, :, None], weight[:, None, :], 0.0)
        enough = tl.sum(kept, 2) >= wanted
        found |= tl.max(tl.where(enough, digit, 0), 1, keep_dims=True) << shift
    return found ^ NO_BAR


@triton.jit
def _token_at(source, floor, bar, point, COLUMNS: tl.constexpr):
    """The first kept token whose cumulative odds pass `point`, or else the last kept."""
    before = tl.full(bar.shape, 0, tl.float32)
    first = tl.full((bar.shape[0], COLUMNS), LAST_ID, tl.int32)
    last = tl.full((bar.shape[0], COLUMNS), 0, tl.int32)
    for start in range(0, source[2], COLUMNS):
        token, _, odds = _load_odds(source, floor, bar, start, COLUMNS)
        past = (before + tl.cumsum(odds, 1) > point) & (odds > 0)
        first = tl.minimum(first, tl.where(past, token, LAST_ID))
        last = tl.where(odds > 0, token, last)
        before += tl.sum(odds, 1, keep_dims=True)
    return tl.minimum(tl.min(first, 1, keep_dims=True), tl.max(last, 1, keep_dims=True))
