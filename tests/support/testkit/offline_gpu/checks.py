"""What the machine code of every variant must satisfy.

The launches are recorded on meta tensors, which also shows that none reads a tensor on the host.
"""

import json
import os
import subprocess
import sys

from testkit.needs import ROOT
from testkit.offline_gpu import SHARED_MEMORY

MOST_SPILLED_BYTES = 64  # of the 1,020 in a thread's registers
_EIGHT_BIT = {"*i8": "I", "*fp8e4nv": "Q"}  # the first letter of their instructions
_OPERANDS = {
    "matmul_kernel": "x",
    "_attention_kernel": "queries",
    "_encoder_attention_kernel": "qkv",
}
_IN_EVERY_MODEL = {
    "matmul_kernel": {"x", "y", "codes"},
    "_attention_kernel": {"cache", "queries", "output", "saved_acc"},
    "rope_and_cache_kernel": {"cache", "qkv", "queries"},
    "edit_kernel": {"logits", "masks"},
    "argmax_kernel": {"logits"},
    "logprobs_kernel": {"logits"},
    "sample_kernel": {"logits"},
}
LARGE_TENSORS = _IN_EVERY_MODEL | {
    "_convolution_kernel": {"x", "y", "cache"},
    "_recurrence_kernel": {"x", "y", "cache"},
    "_cap_kernel": {"x", "y"},
}
_OF_ENCODERS = {
    "_encoder_attention_kernel": {"qkv", "output"},
    "_layer_norm_kernel": {"x", "y"},
    "_gelu_kernel": {"x"},
    "_mean_kernel": {"x"},
}
COMMON_KERNELS = set(_IN_EVERY_MODEL)


def run_compiler(module, *arguments, triton=None):
    """The JSON lines that a module of this package prints, in a process with no interpreter.

    `triton` is a folder that holds another release of it.
    """
    path = filter(None, [triton, ROOT / "tests/support", *sys.path])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return [json.loads(line) for line in lines]


def faults_of(report):
    """The promises that a variant breaks."""
    name, given = report["name"], report["arguments"]
    operands = given.get(_OPERANDS.get(name))
    # float32's attention has one stage, and a tile too small for Hopper's own instructions.
    is_small = name.endswith("_attention_kernel") and given["output"] == "*fp32"
    by_warp_group = report["capability"] == 90 and not is_small
    instruction = "wgmma.mma_async" if by_warp_group else "mma.sync"
    expected = [instruction] if operands in ("*bf16", "*fp16", *_EIGHT_BIT) else []
    suffix = "GMMA" if by_warp_group else "MMA"
    eight_bit = [_EIGHT_BIT[operands] + suffix] if operands in _EIGHT_BIT else []
    shared_memory = SHARED_MEMORY.get(report["capability"], min(SHARED_MEMORY.values()))
    promises = {
        "tensor cores for 8 and 16 bits, and only then": report["tensor_core"] == expected,
        "8-bit instructions for 8 bits": report["eight_bit_products"] == eight_bit,
        "loads ahead": report["pipelined"] or not expected or is_small,
        "fits shared memory": report["shared_bytes"] <= shared_memory,
        "spills next to nothing": report["spilled_bytes"] <= MOST_SPILLED_BYTES,
        "keeps the tensor cores' operands intact": not report["hazards"],
        "no atomics": not report["atomics"],
        "no TF32": not report["tf32"],
        "64-bit offsets": (LARGE_TENSORS | _OF_ENCODERS).get(name, set())
        <= set(report["wide_pointers"]),
    }
    return [promise for promise, kept in promises.items() if not kept]


def compilation_faults(capability, extent, kernels=COMMON_KERNELS):
    """`extent` is as `__main__` takes it, and must reach these kernels."""
    reports = run_compiler("__main__", capability, extent)
    assert {report["name"] for report in reports} >= set(kernels)
    if extent in ("sample", "bfloat16"):  # each 8-bit product that the card has must be among them
        assert {report["name"] for report in reports} >= set(_OF_ENCODERS)
        found = {(r["name"], name[0]) for r in reports for name in r["eight_bit_products"]}
        matmuls = {("matmul_kernel", kind) for kind in ("IQ" if capability >= 89 else "I")}
        assert found == {*matmuls, ("_attention_kernel", "I")}
    return [f"{fault}: {report}" for report in reports for fault in faults_of(report)]
