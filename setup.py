"""Maps the three source folders under `batchmill`, and builds the C kernels if it can."""

import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup

FOLDERS = ["kernels", "worker", "jobs"]

# No fused or regrouped arithmetic beyond what the source spells out: answers must repeat.
FLAGS = "-std=gnu11 -O3 -g0 -fno-wrapv -ffp-contract=off -fno-math-errno -fvisibility=hidden"
AVX512 = "-DISA_AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"
WIDE = "-mtune=skylake-avx512 -mprefer-vector-width=512"
ISA_FLAGS = {"portable": ""}
if platform.machine() == "x86_64":
    ISA_FLAGS |= {
        "avx2": "-DISA_AVX2 -mavx2 -mfma -mtune=haswell",
        "avx512": f"{AVX512} {WIDE}",
        "avx512bf16": f"{AVX512} {WIDE} -DISA_BF16 -mavx512bf16",
    }


def kernels_for(isa: str) -> Extension:
    return Extension(
        f"batchmill.kernels.cpu._{isa}",
        sources=["kernels/cpu/build.c"],
        depends=sorted(map(str, Path("kernels/cpu/native").glob("*.[ch]"))),
        define_macros=[("MODULE", f"_{isa}"), ("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=f"{FLAGS} {ISA_FLAGS[isa]} -pthread".split(),
        extra_link_args=["-pthread"],
        libraries=["m"],
        py_limited_api=True,
        optional=True,
    )


setup(
    package_dir={f"batchmill.{folder}": folder for folder in FOLDERS},
    packages=[
        f"batchmill.{package}"
        for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_data={"": ["py.typed", "*.json", "*.toml", "*.html", "*.css", "*.jinja"]},
    ext_modules=[kernels_for(isa) for isa in ISA_FLAGS],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
