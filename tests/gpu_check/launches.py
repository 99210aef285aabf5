"""Many launches of each tile of a format on a full card. A rare race shows as other bits."""

import torch
from matrices import differs, random_linear, random_rows

from testkit.tiles import tile_name, tiles_of, with_one_tile


def repeat(part, form):
    outputs, inputs, rows, launches = (64, 128, 40, 2) if part.toy else (4096, 1024, 1024, 3000)
    backend = part.triton()
    kernel = random_linear(backend, form, outputs, inputs)
    card, x = kernel.card, random_rows(backend, rows, inputs)
    expected = kernel(x)
    assert expected.isfinite().all() and expected.any()

    def differing(tile, waits):
        kernel.card = with_one_tile(card, tile)._replace(waits=waits)
        count = torch.zeros((), dtype=torch.int64, device=part.device)
        for _ in range(launches):
            count += differs(kernel(x), expected)
        return int(count)

    part.note(launches=launches)
    tiles = tiles_of(getattr(card, kernel.table))
    served = {tile_name(tile): differing(tile, card.waits) for tile in tiles}
    part.note(differing=served)
    assert not any(served.values()), served
    if card.waits and kernel.table == "packed":  # to learn if the wait is needed: it fails nothing
        unguarded = {tile_name(tile): differing(tile, False) for tile in tiles}
        part.note(differing_without_the_wait=unguarded)
