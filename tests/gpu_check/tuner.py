"""Times the screened matmul tiles beside cuBLAS, and writes the card's table."""

import json
import math
import re
from collections import defaultdict
from functools import partial
from itertools import groupby

import torch
from matrices import FORMATS, differs, random_linear, random_rows

from batchmill.kernels.gpu.tiles import MatmulTile, card_file
from batchmill.kernels.select import device_name
from testkit.tiles import tile_name, tiles_of, with_one_tile

SCREENED = "screened-tiles.json"
MOST_TILES = 5  # of each kind: every tile is one more kernel to compile at a cold start
ROTATED_BYTES = 128 << 20  # a model's weights never stay in the L2 cache, of up to 96 MB
MOST_COPIES = 128
KINDS = {"dense": ["dense"], "int8": ["rotated-int8"], "fp8": ["fp8"], "packed": ["int4", "int8"]}
# Outputs and inputs: those of a small model, then each product of Llama-3-8B.
SHAPES = [
    *((outputs, 2048) for outputs in (1024, 2048)),
    *((outputs, 4096) for outputs in (4096, 6144, 14336, 28672, 128256)),
    (4096, 14336),
]
TOY_SHAPES = [(64, 128), (256, 128)]
# Outputs, rows, depth and warps, and the numbers of stages to try.
CANDIDATES = {
    (64, 32, 128, 4): (4, 5),
    (128, 32, 128, 4): (3,),
    (128, 32, 128, 8): (4,),
    (64, 64, 128, 4): (3,),
    (64, 64, 64, 4): (4,),
    (128, 64, 64, 4): (4,),
    (128, 64, 64, 8): (4,),
    (128, 64, 128, 8): (3,),
    (256, 64, 64, 8): (4,),
    (64, 128, 64, 4): (3, 4),
    (64, 128, 128, 4): (3,),
    (128, 128, 64, 4): (3,),
    (128, 128, 64, 8): (3, 4, 5),
    (128, 128, 128, 8): (3,),
    (256, 128, 64, 8): (3, 4),
    (64, 256, 64, 4): (4,),
    (128, 256, 64, 8): (3, 4),
}
# A turn of 128 bytes takes the shared memory of 64 16-bit inputs. FP8 allows no other depth.
EIGHT_BIT_CANDIDATES = {
    (64, 32, 128, 4): (4, 6),
    (128, 32, 128, 8): (4,),
    (64, 64, 128, 4): (5,),
    (128, 64, 128, 4): (4,),
    (128, 64, 128, 8): (4,),
    (64, 128, 128, 4): (3, 4),
    (128, 128, 128, 4): (3,),
    (128, 128, 128, 8): (3, 4, 6),
    (256, 64, 128, 8): (4,),
    (64, 256, 128, 4): (4,),
    (128, 256, 128, 8): (3, 4),
}


def candidates(card, kind, toy):
    """The card's present tiles too, so that tuning never gives a slower table."""
    shapes = EIGHT_BIT_CANDIDATES if kind in ("int8", "fp8") else CANDIDATES
    listed = [MatmulTile(*shape, n) for shape, stages in shapes.items() for n in stages]
    if toy:  # dense tiles also show a choice, and one that is too large
        larger = [MatmulTile(128, 128, 128, 8, stages) for stages in (3, 8)]
        return listed[:1] + larger * (kind == "dense")
    return list(dict.fromkeys([*listed, *tiles_of(getattr(card, kind))]))


def tune(part):
    backend, screened = part.triton(), json.loads((part.work / SCREENED).read_text())
    stored = json.loads(card_file(backend.isa).read_text())
    stored["timed_on"] = device_name(part.device)
    for kind, listed in screened.items():
        forms, tiles = KINDS[kind], [MatmulTile(*tile) for tile in listed]
        timings = []
        for form in forms[:1] if part.toy else forms:
            for shape in TOY_SHAPES if part.toy else SHAPES:
                timings += time_shape(part, backend, form, shape, tiles)
        stored[kind] = fit_table(timings)
        save(part, backend, stored)  # a crash in the next kind must not lose this one


def save(part, backend, stored):
    part.note(table=stored)
    if part.toy and part.device.type == "cuda":
        return  # toy shapes would make a bad table for the card
    path = part.work / f"tiles/{backend.isa}.json"
    path.parent.mkdir(exist_ok=True)
    text = json.dumps(stored, indent=2)
    path.write_text(re.sub(r"\[[^]]*]", lambda m: json.dumps(json.loads(m[0])), text) + "\n")


def time_shape(part, backend, form, shape, tiles):
    """For each bucket of rows: (outputs, rows, each tile's seconds, or None for other bits)."""
    outputs, inputs = shape
    size = outputs * inputs * FORMATS[form].bits // 8
    copies = 1 if part.toy else min(math.ceil(ROTATED_BYTES / size), MOST_COPIES)
    kernels = [random_linear(backend, form, outputs, inputs) for _ in range(copies)]
    card, timings, products = kernels[0].card, [], []
    if form == "dense":
        weights = [random_rows(backend, outputs, inputs) for _ in range(copies)]
        products = [partial(torch.nn.functional.linear, weight=weight) for weight in weights]

    def seconds_of(functions, x):
        def step():
            for function in functions:
                function(x)

        return part.seconds_of(step) / copies

    for rows in card.buckets:
        x = random_rows(backend, min(rows, 40) if part.toy else rows, inputs)
        kernels[0].card = card
        expected, seconds = kernels[0](x), {}
        for tile in tiles:
            for kernel in kernels:
                kernel.card = with_one_tile(card, tile)
            seconds[tile] = None if differs(kernels[0](x), expected) else seconds_of(kernels, x)
        timings.append((outputs, rows, seconds))
        named = {tile_name(tile): time for tile, time in seconds.items()}
        named |= {"cublas": seconds_of(products, x)} if products else {}
        point = {"format": form, "outputs": outputs, "inputs": inputs, "rows": rows}
        part.add(timings=point | {"seconds": named})
    return timings


def fit_table(timings):
    """A tile whose bits differed even once is never used."""
    tiles = [tile for tile in timings[0][2] if all(times[tile] for _, _, times in timings)]
    assert tiles, "every tile changes the bits"
    # A tile's cost in a cell is its time over the best tile's, summed over formats and depths.
    costs = defaultdict(lambda: dict.fromkeys(tiles, 0.0))
    for outputs, rows, times in timings:
        best = min(times[tile] for tile in tiles)
        for tile in tiles:
            costs[outputs, rows][tile] += times[tile] / best

    def total(chosen):
        return sum(min(cell[tile] for tile in chosen) for cell in costs.values())

    chosen = []
    for _ in range(MOST_TILES):
        chosen.append(min(tiles, key=lambda tile: total([*chosen, tile])))
    table = defaultdict(dict)
    cells = sorted(costs)
    for (outputs, tile), run in groupby(cells, lambda c: (c[0], min(chosen, key=costs[c].get))):
        table[outputs][max(rows for _, rows in run)] = tile
    return dict(table)
