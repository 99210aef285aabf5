"""Prints the register hazards in each of Hopper's tensor-core kernels: `sample|all|unguarded`."""

import json
import sys
from unittest.mock import patch

import torch
import triton

from batchmill.kernels import gpu
from testkit.kernels import integer
from testkit.offline_gpu.compiler import inspect
from testkit.offline_gpu.variants import hopper_sample, hopper_variants, matmul_variant

extent = sys.argv[1]
if extent == "unguarded":
    with patch.object(gpu, "_overwrites_operands", lambda isa: False):
        tile = gpu.tiles.MatmulTile(64, 32, 128, 4, 5)
        variants = [matmul_variant(90, torch.bfloat16, integer(8), tile)]
else:
    variants = hopper_sample() if extent == "sample" else hopper_variants()
for variant in variants:
    print(json.dumps(inspect(variant) | {"triton": triton.__version__}), flush=True)
