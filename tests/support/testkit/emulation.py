"""The AVX-512 kernels, built on SIMDe so that a processor without those instructions tests them."""

import importlib.util
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from testkit.needs import ROOT, missing

FLAGS = "-shared -fPIC -O1 -fno-inline -fvisibility=hidden -Wno-psabi -ffp-contract=off -pthread"
TARGET = "-mavx2 -mfma -DEMULATED -DISA_AVX512 -DISA_BF16 -DMODULE=_emulated"


def emulated_backend(dtype):
    from batchmill.kernels.cpu import CpuBackend

    return CpuBackend(dtype, kernels=("avx512bf16", _build()))


@cache
def _build():
    folders = [ROOT / ".tools/include", Path("/usr/include"), Path("/usr/local/include")]
    simde = next((f for f in folders if (f / "simde/x86/avx512/dpbf16.h").exists()), None)
    if simde is None:
        missing("SIMDe's headers are not installed (conda-forge: simde)")
    headers = [ROOT / "tests/support/emulation", simde, sysconfig.get_path("include")]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "_emulated.so")
        command = ["cc", *FLAGS.split(), *TARGET.split(), *(f"-I{path}" for path in headers)]
        subprocess.run([*command, ROOT / "kernels/cpu/build.c", "-lm", "-o", library], check=True)
        spec = importlib.util.spec_from_file_location("_emulated", library)
        return importlib.util.module_from_spec(spec)
