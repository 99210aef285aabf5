"""Plans a step's attention for all its layers: which rows read which keys together.

A task is a range of rows within one row tile, and one program computes it for one KV head. A task
of the shared pass has neighbouring sequences that start with the same blocks. A task of the second
pass has one sequence.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batchmill.kernels.gpu.kv_cache import BLOCK_TOKENS
from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.ops.attention import AttentionMetadata

COMPARED_AT_ONCE = tl.constexpr(64)
ROUNDS = tl.constexpr(3)
UNLIMITED = tl.constexpr(1 << 30)
# A task's first row and its end; its first sequence; the least and the greatest of its positions;
# and the tokens of its shared prefix. All are 0 where there is no task.
TASK_FIELDS = tl.constexpr(6)


class Plan(NamedTuple):
    """Each is [places, TASK_FIELDS]. A step's shape fixes the places, so some stay empty."""

    shared_tasks: Tensor  # the first of each row tile, then the second of each, and so on
    own_tasks: Tensor  # at the sum of the row tile's index and the sequence's


def plan(batch: AttentionMetadata, tile_rows: int, keys: int) -> Plan:
    rows, (sequences, table_width) = len(batch.positions), batch.block_tables.shape
    tiles, groups = triton.cdiv(rows, tile_rows), min(tile_rows, sequences) // 2
    places = groups * tiles, tiles + sequences - 1
    tasks = Plan(*(batch.positions.new_zeros(count, TASK_FIELDS.value) for count in places))
    columns = batch.positions, batch.sequence_of_row, batch.block_tables
    launch(
        _plan_kernel,
        (tiles,),
        *(*tasks, *(column.contiguous() for column in columns), rows, table_width),
        TILE_ROWS=tile_rows,
        LANES=triton.next_power_of_2(tile_rows),
        KEYS=keys,
        num_warps=8 if tile_rows > 32 else 4,
    )
    return tasks


@triton.jit(
    do_not_specialize=["rows", "table_width"],
    do_not_specialize_on_alignment=["positions", "sequence_of_row", "block_tables"],
)
def _plan_kernel(
    shared_tasks, own_tasks, positions, sequence_of_row, block_tables, rows, table_width,
    TILE_ROWS: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Cut a row tile into groups that each share a prefix of whole key tiles.

    LANES is TILE_ROWS, rounded up to a power of two.
    """
    index = tl.arange(0, LANES)
    row = tl.program_id(0) * TILE_ROWS + index
    inside = (index < TILE_ROWS) & (row < rows)
    position = tl.load(positions + row, mask=inside, other=-1)
    follows = (index > 0) & (position >= 0)
    sequence = tl.load(sequence_of_row + row, mask=position >= 0, other=0)
    sequence_above = tl.load(sequence_of_row + row - 1, mask=follows, other=0)
    position_above = tl.load(positions + row - 1, mask=follows, other=0)
    boundary = follows & (sequence != sequence_above)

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
    shared, starts_group = joined, ~follows
    for _ in range(ROUNDS):
        taken = (
            tl.max(tl.where(index[None, :] == index[:, None] - 1, shared[None, :], 0), 1) + shared
        )
        free = tl.where(taken > 0, 0, common)
        saved = free * tl.sum((free[None, :] >= free[:, None]).to(tl.int32), 1)
        least = tl.max(tl.where(saved == tl.max(saved, 0), free, 0), 0)
        joined += tl.where(free >= least, free, 0)
        starts_group = ~follows | (boundary & (joined == 0))
        shared = _least(_together(starts_group) & (joined[None, :] > 0), joined)
        shared = tl.where(shared == UNLIMITED, 0, shared)

    leads = starts_group & (shared > 0)
    place = (tl.cumsum(leads.to(tl.int32), 0) - 1) * tl.num_programs(0) + tl.program_id(0)
    _store_tasks(shared_tasks, place, starts_group, leads, row, sequence, position, shared)
    starts = ~follows | boundary
    leads, place = starts & (position >= 0), sequence + tl.program_id(0)
    _store_tasks(own_tasks, place, starts, leads, row, sequence, position, shared)


@triton.jit
def _together(starts):
    """For each two rows, whether no range starts between them."""
    ranges = tl.cumsum(starts.to(tl.int32), 0)
    return ranges[None, :] == ranges[:, None]


@triton.jit
def _least(together, values):
    return tl.min(tl.where(together, values[None, :], UNLIMITED), 1)


@triton.jit
def _store_tasks(tasks, place, starts, wanted, row, sequence, position, shared):
    """The first row of each wanted range writes its task."""
    together = _together(starts)
    end, latest = 1 - _least(together, -row), -_least(together, -position)
    fields = row, end, sequence, _least(together, position), latest, shared
    for field in tl.static_range(TASK_FIELDS):
        tl.store(tasks + place * TASK_FIELDS + field, fields[field], mask=wanted)
