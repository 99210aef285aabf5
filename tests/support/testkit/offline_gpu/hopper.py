"""Prints the register hazards in each of Hopper's tensor-core kernels: `sample|all|unguarded`."""

import json
import sys
from unittest.mock import patch

import triton

from batchmill.kernels import gpu
from testkit.offline_gpu.compiler import inspect
from testkit.offline_gpu.variants import tensor_core_sample, tensor_core_variants

extent = sys.argv[1]
if extent == "unguarded":
    with patch.object(gpu, "_overwrites_operands", lambda isa: False):
        variants = [v for v in tensor_core_variants(90) if v.arguments.get("BITS") == 8][:1]
else:
    variants = tensor_core_sample(90) if extent == "sample" else tensor_core_variants(90)
for variant in variants:
    print(json.dumps(inspect(variant) | {"triton": triton.__version__}), flush=True)
