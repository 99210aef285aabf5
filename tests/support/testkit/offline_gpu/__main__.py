"""Prints a JSON report for each kernel variant of one card.

Its arguments are `CAPABILITY sample|flagships|flagship-sample|DTYPE`.
"""

import json
import sys

from testkit.offline_gpu.compiler import inspect
from testkit.offline_gpu.flagships import flagship_sample, flagship_variants
from testkit.offline_gpu.variants import every_variant, sample

EXTENTS = {"sample": sample, "flagships": flagship_variants, "flagship-sample": flagship_sample}

capability, extent = int(sys.argv[1]), sys.argv[2]
variants = EXTENTS[extent](capability) if extent in EXTENTS else every_variant(capability, extent)
for variant in variants:
    print(json.dumps(inspect(variant)), flush=True)
