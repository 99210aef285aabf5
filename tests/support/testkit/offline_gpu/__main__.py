"""Prints a JSON report for each kernel variant of one card: `CAPABILITY sample|DTYPE`."""

import json
import sys

from testkit.offline_gpu.compiler import inspect
from testkit.offline_gpu.variants import every_variant, sample

capability, extent = int(sys.argv[1]), sys.argv[2]
for variant in sample(capability) if extent == "sample" else every_variant(capability, extent):
    print(json.dumps(inspect(variant)), flush=True)
