"""Finds neighbouring rows whose sequences start with the same blocks."""

import triton
import triton.language as tl

from batchmill.kernels.gpu.rope import BLOCK_TOKENS

COMPARED_AT_ONCE = tl.constexpr(64)
ROUNDS = tl.constexpr(3)
UNLIMITED = tl.constexpr(1 << 30)


@triton.jit(
    do_not_specialize=["rows", "table_width"],
    do_not_specialize_on_alignment=["positions", "sequence_of_row", "block_tables"],
)
def shared_prefix_kernel(
    shared_tokens, group_ends, positions, sequence_of_row, block_tables, rows, table_width,
    TILE_ROWS: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Cut a row tile into groups that each share a prefix of whole key tiles.

    A row gets its group's prefix length, or 0. The first row of a group with a prefix also gets
    the group's end; any other gets 0. LANES is TILE_ROWS, rounded up to a power of two.
    """
    index = tl.arange(0, LANES)
    row = tl.program_id(0) * TILE_ROWS + index
    inside = (index < TILE_ROWS) & (row < rows)
    position = tl.load(positions + row, mask=inside, other=-1)
    follows = (index > 0) & (position >= 0)
    sequence = tl.load(sequence_of_row + row, mask=follows, other=0)
    sequence_above = tl.load(sequence_of_row + row - 1, mask=follows, other=0)
    position_above = tl.load(positions + row - 1, mask=follows, other=0)
    boundary = sequence != sequence_above

    # At each boundary between two sequences: the tokens that they have in common.
    blocks = tl.where(boundary, (tl.minimum(position, position_above) + 1) // BLOCK_TOKENS, 0)
    for start in range(0, tl.max(blocks, 0), COMPARED_AT_ONCE):
        entry = start + tl.arange(0, COMPARED_AT_ONCE)[None, :]
        open_ = entry < blocks[:, None]
        own = tl.load(block_tables + sequence[:, None] * table_width + entry, open_, 0)
        above = tl.load(block_tables + sequence_above[:, None] * table_width + entry, open_, 0)
        blocks = tl.minimum(blocks, tl.min(tl.where(own != above, entry, UNLIMITED), 1))
    common = blocks * BLOCK_TOKENS // KEYS * KEYS

    # All may share a short prefix, and some a long one. So join at the length that saves the most
    # reads, then do the same among the rows that are left.
    joined = tl.full((LANES,), 0, tl.int32)  # `common`, at the boundaries inside a group
    shared, end = joined, joined
    for _ in range(ROUNDS):
        taken = (
            tl.max(tl.where(index[None, :] == index[:, None] - 1, shared[None, :], 0), 1) + shared
        )
        free = tl.where(taken > 0, 0, common)
        saved = free * tl.sum((free[None, :] >= free[:, None]).to(tl.int32), 1)
        least = tl.max(tl.where(saved == tl.max(saved, 0), free, 0), 0)
        joined += tl.where(free >= least, free, 0)
        shared, end = _groups(row, ~follows | (boundary & (joined == 0)), joined)
    tl.store(shared_tokens + row, shared, mask=inside)
    tl.store(group_ends + row, end, mask=inside)


@triton.jit
def _groups(row, starts_group, joined):
    group = tl.cumsum(starts_group.to(tl.int32), 0)
    together = group[None, :] == group[:, None]
    shared = tl.min(tl.where(together & (joined[None, :] > 0), joined[None, :], UNLIMITED), 1)
    shared = tl.where(shared == UNLIMITED, 0, shared)
    end = tl.max(tl.where(together, row[None, :] + 1, 0), 1)
    return shared, tl.where(starts_group & (shared > 0), end, 0)
