"""Biases, penalties and masks, applied to each row of logits in place."""

import triton
import triton.language as tl

from batchmill.kernels.gpu.launch import INFINITY
from batchmill.kernels.gpu.logprobs import load_logits
from batchmill.kernels.gpu.rows import program_rows
from batchmill.kernels.ops import sampler

NO_MASK = tl.constexpr(sampler.NO_MASK)
LARGEST = tl.constexpr(sampler.LARGEST)


@triton.jit(
    do_not_specialize=["rows", "width", "words"],
    do_not_specialize_on_alignment=["logits", *sampler.LogitEdits._fields],
)
def edit_kernel(
    logits, ids, amounts, masks, start, biases, seen, divisor, allowed, asides, rows, width, words,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row's threads take over each other's logits from stage to stage, hence the barriers."""
    row, valid = program_rows(rows, ROWS)
    logits += row * width
    column = tl.arange(0, COLUMNS)[None, :]

    first = tl.load(start + row, mask=valid, other=0)
    count = tl.load(biases + row, mask=valid, other=0)
    for done in range(0, tl.max(count), COLUMNS):
        entry, exists = first + done + column, done + column < count
        place = logits + tl.load(ids + entry, mask=exists, other=0)
        biased = tl.load(place, mask=exists) + tl.load(amounts + entry, mask=exists)
        tl.store(place, biased, mask=exists)
    tl.debug_barrier()

    first += count
    count = tl.load(seen + row, mask=valid, other=0)
    penalty = tl.broadcast_to(tl.load(divisor + row, mask=valid, other=1.0), (ROWS, COLUMNS))
    for done in range(0, tl.max(count), COLUMNS):
        entry, exists = first + done + column, done + column < count
        place = logits + tl.load(ids + entry, mask=exists, other=0)
        value = tl.load(place, mask=exists, other=1.0)
        value = tl.where(value > 0, tl.div_rn(value, penalty), value * penalty)
        value -= tl.load(amounts + entry, mask=exists)
        value = tl.where(value > LARGEST, LARGEST, tl.where(value < -LARGEST, -LARGEST, value))
        tl.store(place, value, mask=exists)
    tl.debug_barrier()

    mask = tl.load(allowed + row, mask=valid, other=NO_MASK)
    aside = tl.load(asides + row, mask=mask != NO_MASK, other=NO_MASK)
    maxima = tl.full((ROWS, COLUMNS), -INFINITY, tl.float32)
    if tl.max(aside) != NO_MASK:
        for done in range(0, width, COLUMNS):
            maxima = tl.maximum(maxima, load_logits(logits, valid, done, width, COLUMNS)[1])
    row_max = tl.max(maxima, 1, keep_dims=True)
    if tl.max(mask) != NO_MASK:
        for done in range(0, width, COLUMNS):
            token = done + column
            is_masked = (token < width) & (mask != NO_MASK)
            barred = is_masked & ~_has(masks, words, mask, token, is_masked)
            is_aside = _has(masks, words, aside, token, barred & (aside != NO_MASK))
            barred &= ~(is_aside & (tl.load(logits + token, mask=is_aside) >= row_max))
            tl.store(logits + token, -INFINITY, mask=barred)


@triton.jit
def _has(masks, words, index, token, wanted):
    word = tl.load(masks + index.to(tl.int64) * words + (token >> 5), mask=wanted, other=0)
    return (word >> (token & 31)) & 1 != 0
