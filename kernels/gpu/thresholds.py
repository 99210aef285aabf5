"""Finds the least logit that top-k or top-p keeps, without sorting and without atomics.

A histogram shows which of sixteen bins holds the threshold. That bin's logits are copied to a short
list, and the search goes on in the list, until what is left of it is all equal.

A list is its start and its length, so a row of logits is one too. As one is gathered, each lane
fills a column of its own. That takes no prefix sum, and the order depends on the row alone.
"""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import INFINITY

BINS = tl.constexpr(16)
STAGES = tl.constexpr(4)
FIRST_SPAN = tl.constexpr(40.0)  # so that a few very low logits do not widen the first bins


@triton.jit
def log_probs(values, row_max, scale):
    """In base 2. The likeliest token gets 0 even if the scale is infinite."""
    return tl.where(values == row_max, 0.0, (values - row_max) * scale)


@triton.jit
def find_threshold(
    listed, scratch, low, high, active, wanted, weighing,
    BY_COUNT: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The highest threshold that keeps `wanted` tokens, or else that share of the probability.

    Only logits from `low` to `high` count. Rows that are not `active` get `low`.
    """
    start, length = listed
    index = tl.arange(0, BINS)[None, :]
    threshold, above = low, tl.full(low.shape, 0, tl.float32)  # the weight beyond `high`
    active &= low < high
    step = tl.minimum(high - low, FIRST_SPAN) / (BINS - 1)
    is_share = tl.full(low.shape, not BY_COUNT, tl.int1)
    while any_of(active):
        edges = tl.where(index == 0, low, tl.maximum(high + step * (index - (BINS - 1)), low))
        length = tl.where(active, length, 0)
        kept = above + _weigh(start, length, edges, high, weighing, BY_COUNT, LANES)
        wanted = tl.where(is_share, wanted * _pick(kept, 0), wanted)
        is_share = tl.full(low.shape, False, tl.int1)

        found = tl.max(tl.where(kept >= wanted, index, -1), 1, keep_dims=True)
        threshold = tl.where(active, _pick(edges, tl.maximum(found, 0)), threshold)
        active &= (found >= 0) & (found < BINS - 1)  # else it is `low` or `high` itself
        above, ceiling = _pick(kept, found + 1), _pick(edges, found + 1)
        start, length, low, high = gather(start, length, scratch, threshold, ceiling, active, LANES)
        active &= low < high
        step = high / (BINS - 1) - low / (BINS - 1)
    return threshold


@triton.jit
def gather(start, length, scratch, floor, ceiling, active, LANES: tl.constexpr):
    """A list's logits from `floor` to below `ceiling`, and the least and greatest of them.

    The list may lie in the scratch itself. It is returned as it is if they do not fit there.
    """
    room, depth = scratch
    lane, wanted = tl.arange(0, LANES)[None, :], tl.where(active, length, 0)
    counts = tl.full((length.shape[0], LANES), 0, tl.int32)
    least = tl.full(counts.shape, INFINITY, tl.float32)
    greatest = tl.full(counts.shape, -INFINITY, tl.float32)
    for done in tl.range(0, tl.max(wanted), LANES, num_stages=STAGES):
        values = tl.load(start + (done + lane), mask=lane < wanted - done, other=-INFINITY)
        inside = (values >= floor) & (values < ceiling)
        tl.store(room + (counts * LANES + lane), values, mask=inside & (counts < depth))
        counts = tl.where(inside, counts + 1, counts)
        least = tl.where(inside, tl.minimum(least, values), least)
        greatest = tl.where(inside, tl.maximum(greatest, values), greatest)
    levels = tl.max(counts, 1, keep_dims=True)
    fits = active & (levels <= depth)
    for level in range(tl.max(tl.where(fits, levels, 0))):
        tl.store(room + (level * LANES + lane), -INFINITY, mask=fits & (level >= counts))
    tl.debug_barrier()  # other threads may read the list
    return (
        tl.where(fits, room, start),
        tl.where(fits, levels * LANES, length),
        tl.min(least, 1, keep_dims=True),
        tl.max(greatest, 1, keep_dims=True),
    )


@triton.jit
def _weigh(start, length, edges, high, weighing, BY_COUNT: tl.constexpr, LANES: tl.constexpr):
    """For each edge, the number or the probability of the logits from it up to `high`."""
    row_max, scale, min_prob = weighing
    lane = tl.arange(0, LANES)[None, :]
    sums = tl.full((length.shape[0], BINS, LANES), 0, tl.float32)
    for done in tl.range(0, tl.max(length), LANES, num_stages=STAGES):
        values = tl.load(start + (done + lane), mask=lane < length - done, other=-INFINITY)
        if BY_COUNT:
            weights = (values <= high).to(tl.float32)
        else:
            probs = tl.exp2(log_probs(values, row_max, scale))
            weights = tl.where((values <= high) & (probs >= min_prob), probs, 0.0)
        reaches = values[:, None, :] >= edges[:, :, None]
        sums = tl.where(reaches, sums + weights[:, None, :], sums)
    return tl.sum(sums, 2)


@triton.jit
def any_of(condition):
    return tl.max(condition.to(tl.int32)) == 1


@triton.jit
def _pick(table, index):
    """Each row's entry at `index`."""
    return tl.max(tl.where(tl.arange(0, BINS)[None, :] == index, table, -INFINITY), 1)[:, None]
