"""Records real launches on meta tensors, compiles them, and reads the machine code."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from testkit.offline_gpu.hazards import register_hazards


class _AbsentCard:
    """All that Triton asks of a driver before it compiles."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton remembers a target for each device

    def get_current_stream(self, device):
        return None


@dataclass(frozen=True)
class Variant:
    """A kernel as Triton specialized it for a launch's arguments."""

    capability: int
    name: str
    key: str
    function: object = field(compare=False, repr=False)
    request: dict = field(compare=False, repr=False)

    @property
    def arguments(self):
        """The type of each argument, or its value if that is compiled in."""
        names = self.function.arg_names
        constants = {names[path[0]]: value for path, value in self.request["constants"].items()}
        return self.request["signature"] | constants

    def compile(self):
        request = self.request
        source = triton.compiler.ASTSource(
            self.function, request["signature"], request["constants"], request["configs"][0]
        )
        options = {name: request[name] for name in ("num_warps", "num_stages", "enable_fp_fusion")}
        return triton.compile(source, _AbsentCard(self.capability).get_current_target(), options)


@contextmanager
def recording(capability):
    """Launches inside this block do not run. Their variants become the keys of the dict."""
    variants = {}

    def record(*, key, fn, compile, **_):
        variants[Variant(capability, fn.name, str(key), fn.jit_function, compile)] = None
        return True

    def run(kernel, *arguments, run=triton.JITFunction.run, **options):
        tensors = filter(torch.is_tensor, [*arguments, *options.values()])
        assert all(tensor.is_meta for tensor in tensors), f"{kernel} is given the host's memory"
        return run(kernel, *arguments, **options)

    triton.runtime.driver.set_active(_AbsentCard(capability))
    with triton.knobs.runtime.scope(), patch.object(triton.JITFunction, "run", run):
        triton.knobs.runtime.jit_cache_hook = record
        yield variants


def cuobjdump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True
        )


def inspect(variant):
    compiled = variant.compile()
    usage = dict(re.findall(r"(\w+):(\d+)", cuobjdump(compiled, "--dump-resource-usage")))
    ptx = compiled.asm["ptx"]
    multiplies = "wgmma" in ptx or re.search(r"mma\.sync.*\.(s8|e4m3)", ptx)
    sass = cuobjdump(compiled, "--dump-sass") if multiplies else ""  # disassembling is slow
    return {
        "capability": variant.capability,
        "name": variant.name,
        "arguments": variant.arguments,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "tensor_core": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\b", ptx))),
        "eight_bit_products": sorted(set(re.findall(r"\b[IQ]G?MMA\b", sass))),
        "pipelined": "cp.async" in ptx,
        "hazards": register_hazards(sass) if "wgmma" in ptx else [],
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "tf32": "tf32" in ptx,
        "wide_pointers": _wide_pointers(compiled.asm["ttir"], variant.function.arg_names),
    }


def _wide_pointers(ir, arguments):
    """The pointer arguments to which the kernel adds a 64-bit offset."""
    origins, wide = {name: name for name in arguments}, set()
    steps = r"%(\w+) = tt\.(addptr|splat|broadcast|expand_dims) %(\w+)(.*?) loc"
    for result, operation, source, rest in re.findall(steps, ir):
        if source in origins:
            origins[result] = origins[source]
            if operation == "addptr" and re.search(r"i64>?$", rest):
                wide.add(origins[source])
    return sorted(wide)
