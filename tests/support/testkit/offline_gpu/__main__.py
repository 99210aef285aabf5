"""Prints a JSON report for each kernel variant of one card: `CAPABILITY sample|DTYPE`."""

import json
import sys

from testkit.offline_gpu.compiler import inspect
from testkit.offline_gpu.variants import every_variant, launched_by, sample

capability, extent = int(sys.argv[1]), sys.argv[2]
if extent == "sample":
    # No number of rows launches a variant that the start-up self-check has not seen.
    unusual = launched_by(capability, [1, 16, 47, 128, 200, 512, 1000, 16384])
    assert unusual == launched_by(capability, None)
for variant in sample(capability) if extent == "sample" else every_variant(capability, extent):
    print(json.dumps(inspect(variant)), flush=True)
