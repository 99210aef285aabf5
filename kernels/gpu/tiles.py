"""Tile shapes for each kind of card. They are data: nothing is tuned at run time."""

from itertools import pairwise
from typing import NamedTuple

import triton

Tiles = tuple["MatmulTile", ...]


class MatmulTile(NamedTuple):
    """Tensor cores add 16 inputs at a time, in order, so the shape never changes a sum.

    Hopper runs a tile of under 64 outputs on other instructions, so its lists hold none.
    """

    outputs: int
    rows: int
    depth: int  # inputs a step; at most packing.PADDED_INPUTS
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int  # (row, head) pairs
    keys: int
    warps: int
    stages: int


class Card(NamedTuple):
    """Lists of tiles run from the smallest to the largest."""

    busy_programs: int  # a grid of this size keeps most of the card at work
    dense: Tiles
    packed: Tiles
    float32: Tiles = (MatmulTile(16, 16, 64, 8, 4), MatmulTile(32, 64, 64, 8, 2))
    attention: AttentionTile = AttentionTile(32, 64, 4, 5)
    wide_attention: AttentionTile = AttentionTile(32, 32, 4, 3)  # heads of over 128
    float32_attention: AttentionTile = AttentionTile(16, 16, 8, 1)
    buckets: tuple[int, ...] = (32, 64, 128, 256, 512, 2048)  # token counts round up to these
    rows: int = 1  # that one program takes, in kernels that work row by row
    columns: int = 4096  # that it takes at a time
    vectors: int = 16  # heads that one program rotates, or tokens that it routes

    @property
    def branch_rows(self) -> tuple[int, ...]:
        """A token count in each bucket."""
        return (3, *(bucket + 1 for bucket in self.buckets[:-1]))


SM_80 = Card(
    busy_programs=80,
    dense=(
        MatmulTile(64, 32, 128, 4, 4),
        MatmulTile(64, 128, 64, 4, 3),
        MatmulTile(128, 256, 64, 8, 3),
    ),
    packed=(
        MatmulTile(64, 32, 128, 4, 4),
        MatmulTile(128, 64, 64, 4, 4),
        MatmulTile(128, 128, 64, 8, 3),
    ),
)
SM_89 = Card(
    busy_programs=56,
    dense=(
        MatmulTile(64, 32, 128, 4, 3),
        MatmulTile(64, 128, 64, 4, 3),
        MatmulTile(128, 128, 64, 4, 3),
    ),
    packed=SM_80.packed,
    attention=AttentionTile(32, 64, 4, 3),
)
SM_90 = Card(
    busy_programs=96,
    dense=(
        MatmulTile(64, 32, 128, 4, 4),
        MatmulTile(64, 128, 64, 4, 4),
        MatmulTile(128, 256, 64, 8, 4),
    ),
    packed=(
        MatmulTile(64, 32, 128, 4, 5),
        MatmulTile(64, 128, 64, 4, 4),
        MatmulTile(128, 256, 64, 8, 4),
    ),
    attention=AttentionTile(64, 64, 4, 5),
    wide_attention=AttentionTile(64, 32, 8, 3),
)

# The interpreter pays for each operation, whatever its size: it gets few, large programs.
_LARGE = (MatmulTile(256, 32, 128, 4, 1), MatmulTile(256, 128, 128, 4, 1))
_LARGE_ATTENTION = AttentionTile(128, 64, 4, 1)
INTERPRETER = Card(
    busy_programs=1,
    dense=_LARGE,
    packed=_LARGE,
    float32=_LARGE,
    attention=_LARGE_ATTENTION,
    wide_attention=_LARGE_ATTENTION,
    float32_attention=_LARGE_ATTENTION,
    buckets=(32, 1024),
    rows=32,
    vectors=256,
)


def card_for(capability: int) -> Card:
    """SM_89's tiles need the least shared memory, so they serve the cards with no table."""
    return {80: SM_80, 90: SM_90}.get(capability, SM_89)


def choose_tile(
    card: Card, tiles: Tiles, outputs: int, tokens: int, slots: int, matrices: int
) -> MatmulTile:
    """The largest tile that the rows need, and that leaves enough programs to keep the card busy.

    Each token is multiplied by `slots` of the matrices.
    """
    pairs = slots * next((n for n in card.buckets if n >= tokens), card.buckets[-1])
    used = min(matrices, pairs)
    rows = pairs // used
    for smaller, tile in reversed(list(pairwise(tiles))):
        programs = used * triton.cdiv(outputs, tile.outputs) * triton.cdiv(rows, tile.rows)
        if rows > smaller.rows and programs >= card.busy_programs:
            return tile
    return tiles[0]
