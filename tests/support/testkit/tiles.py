"""Cards with chosen matmul tiles."""


def tiles_of(table):
    """From the smallest to the largest."""
    tiles = {tile for by_rows in table.values() for tile in by_rows.values()}
    return sorted(tiles, key=lambda tile: (tile.outputs * tile.rows, tile))


def with_one_tile(card, tile):
    table = {1: {1: tile}}
    return card._replace(dense=table, packed=table)


def tile_name(tile):
    return "{}x{}x{}-w{}-s{}".format(*tile)
