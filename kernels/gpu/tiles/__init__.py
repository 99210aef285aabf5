"""Tile shapes for each kind of card. They are data: nothing is tuned at run time.

Each card has a JSON file here. The tuner of `make gpu-check` writes its matmul tables.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from batchmill.kernels.fp8 import has_fp8

FOLDER = Path(__file__).parent
INTERPRETER = "interpreter"
_DEFAULT_CARD = "sm_89"  # its tiles need the least shared memory
TENSOR_CORE_TABLES = ("dense", "packed", "int8", "fp8")


class MatmulTile(NamedTuple):
    """Tensor cores add a fixed number of inputs at a time, so the shape never changes a sum.

    Hopper runs a tile of under 64 outputs on other instructions, so its tables hold none.
    """

    outputs: int
    rows: int
    depth: int  # inputs per turn of the K loop: at most 128, and just that for `fp8`
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int  # (row, head) pairs
    keys: int  # it orders the softmax's sums, so changing it changes an answer's bits
    warps: int
    stages: int


# The tiles for a matrix of about so many outputs, by the most rows that each is used for.
TileTable = dict[int, dict[int, MatmulTile]]


class Card(NamedTuple):
    timed_on: str | None  # the GPU on which the tensor cores' tables were tuned
    buckets: tuple[int, ...]  # token counts round up to these
    dense: TileTable
    packed: TileTable  # weights that are widened to 16 bits
    int8: TileTable
    fp8: TileTable  # empty if the card cannot multiply in FP8
    float32: TileTable
    attention: AttentionTile
    wide_attention: AttentionTile  # heads of over 128
    widest_attention: AttentionTile  # heads of over 256
    float32_attention: AttentionTile
    rows: int  # rows per program, in the kernels that work row by row
    columns: int  # columns that such a program takes at a time
    vectors: int  # heads that one program rotates, or tokens that it routes
    waits: bool = False  # a matmul of packed weights finishes each product before it unpacks more
    splits_bytes: bool = False  # if Triton prefetches 8-bit operands, each byte takes a register

    @property
    def branch_rows(self) -> tuple[int, ...]:
        """A token count in each bucket."""
        return (3, *(bucket + 1 for bucket in self.buckets[:-1]))


def card_file(isa: str) -> Path:
    path = FOLDER / f"{isa}.json"
    return path if path.exists() else FOLDER / f"{_DEFAULT_CARD}.json"


@cache
def card_for(isa: str) -> Card:
    """`isa` is a name such as sm_90, or INTERPRETER."""
    fields = json.loads(card_file(isa).read_bytes())
    fields["buckets"] = tuple(fields["buckets"])
    if not has_fp8(isa):  # it may have borrowed sm_89's file
        fields["fp8"] = {}
    for name in (*TENSOR_CORE_TABLES, "float32"):
        fields[name] = _table(fields[name])
    for name in ("attention", "wide_attention", "widest_attention", "float32_attention"):
        fields[name] = AttentionTile(*fields[name])
    return Card(**fields)


def _table(stored: dict[str, dict[str, Any]]) -> TileTable:
    return {
        int(outputs): {int(rows): MatmulTile(*tile) for rows, tile in tiles.items()}
        for outputs, tiles in stored.items()
    }


def choose_tile(
    card: Card, table: TileTable, outputs: int, tokens: int, slots: int, matrices: int
) -> MatmulTile:
    """Each token is multiplied by `slots` of the matrices. Those in use count as one tall matrix.

    All the token counts of a bucket get one tile, so that the start-up check reaches every tile.
    """
    pairs = slots * next((n for n in card.buckets if n >= tokens), card.buckets[-1])
    used = min(matrices, pairs)
    outputs, rows = outputs * used, pairs // used
    tiles = table[min(table, key=lambda listed: max(listed / outputs, outputs / listed))]
    return tiles[min((most for most in tiles if most >= rows), default=max(tiles))]
