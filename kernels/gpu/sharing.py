"""Finds neighbouring rows whose sequences start with the same blocks."""

import triton
import triton.language as tl

from batchmill.kernels.gpu.rotary import BLOCK_TOKENS

COMPARED_AT_ONCE = tl.constexpr(64)
UNLIMITED = tl.constexpr(1 << 30)


@triton.jit(
    do_not_specialize=["rows", "table_width"],
    do_not_specialize_on_alignment=["positions", "sequence_of_row", "block_tables"],
)
def find_groups_kernel(
    shared_tokens, group_ends, positions, sequence_of_row, block_tables, rows, table_width,
    STRIP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Cut a strip of rows into groups that each share a prefix of whole key tiles.

    A row gets its group's prefix length, or 0. The first row of a group with a prefix also gets
    the group's end; any other gets 0. LANES is STRIP, rounded up to a power of two.
    """
    lane = tl.arange(0, LANES)
    row = tl.program_id(0) * STRIP + lane
    inside = (lane < STRIP) & (row < rows)
    position = tl.load(positions + row, mask=inside, other=-1)
    follows = (lane > 0) & (position >= 0)
    sequence = tl.load(sequence_of_row + row, mask=follows, other=0)
    sequence_above = tl.load(sequence_of_row + row - 1, mask=follows, other=0)
    position_above = tl.load(positions + row - 1, mask=follows, other=0)
    border = sequence != sequence_above

    # At each border between two sequences: the tokens that they have in common.
    blocks = tl.where(border, (tl.minimum(position, position_above) + 1) // BLOCK_TOKENS, 0)
    for start in range(0, tl.max(blocks, 0), COMPARED_AT_ONCE):
        entry = start + tl.arange(0, COMPARED_AT_ONCE)[None, :]
        open_ = entry < blocks[:, None]
        own = tl.load(block_tables + sequence[:, None] * table_width + entry, open_, 0)
        above = tl.load(block_tables + sequence_above[:, None] * table_width + entry, open_, 0)
        blocks = tl.minimum(blocks, tl.min(tl.where(own != above, entry, UNLIMITED), 1))
    common = blocks * BLOCK_TOKENS // KEYS * KEYS

    # All may share a short prefix, and some a long one. Join at the length that saves most reads.
    saved = common * tl.sum((common[None, :] >= common[:, None]).to(tl.int32), 1)
    least = tl.max(tl.where(saved == tl.max(saved, 0), common, 0), 0)
    joined = (common >= least) & (common > 0)
    leads = ~follows | (border & ~joined)
    group = tl.cumsum(leads.to(tl.int32), 0)
    together = group[None, :] == group[:, None]
    shared = tl.min(tl.where(together & joined[None, :], common[None, :], UNLIMITED), 1)
    shared = tl.where(shared == UNLIMITED, 0, shared)
    end = tl.max(tl.where(together, row[None, :] + 1, 0), 1)
    tl.store(shared_tokens + row, shared, mask=inside)
    tl.store(group_ends + row, tl.where(leads & (shared > 0), end, 0), mask=inside)
