"""The shipped tile tables are whole, and the start-up check reaches whatever they choose."""

from itertools import product

import pytest

from batchmill.kernels.fp8 import has_fp8
from batchmill.kernels.gpu import tiles
from batchmill.kernels.gpu.packing import PADDED_INPUTS
from testkit.tiles import tiles_of

CARDS = sorted(path.stem for path in tiles.FOLDER.glob("*.json"))


@pytest.mark.parametrize("isa", CARDS)
def test_the_checked_row_counts_reach_every_tile_that_a_matrix_gets(isa):
    card = tiles.card_for(isa)
    tables = filter(None, (getattr(card, name) for name in (*tiles.TENSOR_CORE_TABLES, "float32")))
    experts = [(1, 1), (2, 8), (8, 128)]
    for table, outputs, (slots, matrices) in product(tables, (8, 576, 6144, 128256), experts):
        checked, launched = (
            {tiles.choose_tile(card, table, outputs, tokens, slots, matrices) for tokens in counts}
            for counts in (card.branch_rows, [*range(1, 800), 8192])
        )
        assert checked == launched


@pytest.mark.parametrize("isa", CARDS)
def test_tiles_suit_the_tensor_cores_and_the_packing(isa):
    card = tiles.card_for(isa)
    for name in tiles.TENSOR_CORE_TABLES:
        for tile in tiles_of(getattr(card, name)):
            assert tile.outputs >= 64 and PADDED_INPUTS % tile.depth == 0
            assert tile.depth == PADDED_INPUTS or name != "fp8"
    assert bool(card.fp8) == has_fp8(isa)


def test_a_matrix_gets_the_tiles_of_the_nearest_size():
    small, middle, large = (tiles.MatmulTile(64, rows, 64, 4, 4) for rows in (32, 128, 256))
    card, table = tiles.card_for("sm_90"), {1024: {64: small, 512: middle}, 16384: {32: large}}

    def choose(outputs, tokens, slots=1, matrices=1):
        return tiles.choose_tile(card, table, outputs, tokens, slots, matrices)

    assert [choose(4000, tokens) for tokens in (64, 65, 9000)] == [small, middle, middle]
    assert choose(4200, 1) == large
    assert [choose(128, 256, 2, 8), choose(1024, 256, 2, 8)] == [small, large]


def test_a_card_without_a_table_gets_the_one_that_needs_least_memory():
    assert tiles.card_for("sm_86") == tiles.card_for("sm_89")._replace(fp8={})
