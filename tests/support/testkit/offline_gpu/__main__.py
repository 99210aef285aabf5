"""Prints a JSON report for each kernel variant of one card: `CAPABILITY sample|DTYPE`."""

import json
import sys
import zlib
from functools import cache
from itertools import product

import torch

from batchmill.kernels.gpu import TritonBackend, packing
from testkit.kernels import E8P, dense, fp8, integer
from testkit.offline_gpu import DTYPES, SHARED_MEMORY
from testkit.offline_gpu.compiler import inspect, recording
from testkit.offline_gpu.models import META, MODELS, run_projections, run_the_rest

# Zero points, and group sizes that are multiples of 32, are data: they make no new variants.
FORMATS = [
    dense(torch.bfloat16),
    integer(8),
    integer(4, 128, asymmetric=True, reordered=True),
    integer(3, 64),
    integer(2, 32),
    integer(4, 16),
    integer(4, 20),
    fp8(),
    E8P,
]
LLAMA, MIXTRAL = MODELS["Llama-3-8B"], MODELS["Mixtral-8x7B"]


def every_variant(capability, dtypes):
    with recording(capability) as variants:
        for dtype in dtypes:
            backend = TritonBackend(META, getattr(torch, dtype))
            for shape in MODELS.values():
                run_the_rest(backend, shape, [3])
            for shape, form in product(MODELS.values(), FORMATS):
                if shape in (LLAMA, MIXTRAL) or form in FORMATS[:3]:
                    run_projections(backend, shape, form, backend.branch_rows)
    return list(variants)


def check_row_counts(capability):
    """No number of rows launches a variant that the start-up self-check has not seen."""

    def launched(row_counts):
        with recording(capability) as variants:
            backend = TritonBackend(META, torch.bfloat16)
            for shape in (LLAMA, MIXTRAL):
                run_the_rest(backend, shape, row_counts or backend.branch_rows)
                run_projections(backend, shape, FORMATS[0], row_counts or backend.branch_rows)
        return set(variants)

    assert launched([1, 16, 47, 128, 200, 512, 1000, 16384]) == launched(None)


def duties(variant):
    """What compiling this variant shows. A sample is a few variants that show all of it.

    Each card compiles each kernel and each trait of the matmul. The cards share out pairs of
    those traits, and the variants of the other kernels.
    """
    given = variant.arguments
    if variant.name == "matmul_kernel":
        area = given["OUTPUTS"] * given["ROWS"]
        form, dtype = (given["ENCODING"], given["BITS"], given["SPAN"]), given["x"]
        tile = ("tile", (area > 2048) + (area > 8192))
        ending = (given["GATED"], given["EXPERTS"], given["y"] == dtype)
        own = [form, dtype, tile, ending]
        shared = [(form, dtype), (form, tile), (ending, dtype), (ending, tile)]
    else:
        own = [variant.name]
        shared = [(variant.name, given)]
    cards = list(SHARED_MEMORY)
    dealt = [d for d in shared if cards[zlib.crc32(repr(d).encode()) % 3] == variant.capability]
    return {repr(duty) for duty in own + dealt}


def sample(variants):
    left = {variant: duties(variant) for variant in variants}
    while any(left.values()):
        chosen = max(left, key=lambda variant: len(left[variant]))
        yield chosen
        done = left[chosen]
        left = {variant: rest - done for variant, rest in left.items()}


if __name__ == "__main__":
    # Operators on meta tensors are slow, and the same weights come up again and again.
    packing._pack_codes, packing._pack_scales = map(
        cache, (packing._pack_codes, packing._pack_scales)
    )
    capability, extent = int(sys.argv[1]), sys.argv[2]
    check_row_counts(capability)
    if extent == "sample":
        variants = sample(every_variant(capability, DTYPES))
    else:
        variants = every_variant(capability, [extent])
    for variant in variants:
        print(json.dumps(inspect(variant)), flush=True)
