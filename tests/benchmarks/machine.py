"""The two cores that every engine gets: what they are, and the most that they can do."""

import json
import os
import platform
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
from processes import execute

CORES = 2
_VECTOR_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile")


class Peaks(NamedTuple):
    """Per second, on all the cores. A multiply-add counts as two operations."""

    int8_ops: float
    int16_ops: float
    float_ops: float
    memory_bytes: float


def confine():
    """Keep this process, and all that it starts, to the first cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def cpu_field(name):
    pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


def vector_flags():
    return [flag for flag in _VECTOR_FLAGS if flag in cpu_field("flags").split()]


def hardware():
    return {
        "cpu": f"{cpu_field('model name')} (family {cpu_field('cpu family')})",
        "cores": len(os.sched_getaffinity(0)),
        "vector_flags": vector_flags(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.platform(),
        "python": platform.python_version(),
    }


def measure_peaks():
    """From a C probe: on AVX2, torch's own operators stay far below what the hardware can do."""
    source = Path(__file__).with_name("peak.c")
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder) / "peak"
        execute("cc", "-O2", "-march=native", "-pthread", source, "-o", probe)
        return Peaks(**json.loads(execute(probe, len(os.sched_getaffinity(0))).stdout))
