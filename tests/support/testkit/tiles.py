"""Cards with chosen matmul tiles."""

from batchmill.kernels.gpu.tiles import TENSOR_CORE_TABLES


def tiles_of(table):
    """From the smallest to the largest."""
    tiles = {tile for by_rows in table.values() for tile in by_rows.values()}
    return sorted(tiles, key=lambda tile: (tile.outputs * tile.rows, tile))


def with_one_tile(card, tile):
    tables = [name for name in TENSOR_CORE_TABLES if getattr(card, name)]
    return card._replace(**{name: {1: {1: tile}} for name in tables})


def tile_name(tile):
    return "{}x{}x{}-w{}-s{}".format(*tile)
