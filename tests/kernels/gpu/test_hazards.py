"""No kernel overwrites a register that Hopper's tensor cores may be reading, in any Triton.

`make test-hazards` installs the older releases. The other compile tests scan the newest.
"""

import os
import re
import tomllib

import pytest

from testkit.needs import ROOT, missing
from testkit.offline_gpu.checks import run_compiler
from testkit.offline_gpu.hazards import register_hazards

RELEASES = re.search(r"^TRITONS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}  # as PyPI's CUDA build of that torch requires

PRODUCT = "HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"  # it reads R8 to R11
WAIT, WAIT_FOR_ALL_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE, LOOP = "PRMT R11, R2, 0x5432, R2", "@!P0 BRA 0x0"
LISTINGS = {
    "before the wait": ([PRODUCT, WRITE, WAIT], 1),
    "of int8": ([PRODUCT.replace("HGMMA.64x32x16.F32.BF16", "IGMMA.64x32x32.S8.S8"), WRITE], 1),
    "of FP8": (["QGMMA.64x32x32.F32.E4M3.E4M3 R24, R8, gdesc[UR4], RZ, !UPT, gsb0", WRITE], 1),
    "after the wait": ([PRODUCT, WAIT, WRITE], 0),
    "in the loop's next turn": ([WRITE, PRODUCT, WAIT_FOR_ALL_BUT_ONE, LOOP, WAIT], 1),
    "in a loop that waits": ([WRITE, PRODUCT, WAIT, LOOP], 0),
    "once a later product is the one left": (
        [PRODUCT, PRODUCT.replace("R8", "R12"), WAIT_FOR_ALL_BUT_ONE, WRITE],
        0,
    ),
    "past a wait that a branch skips": ([PRODUCT, "@P0 BRA 0x30", WAIT, WRITE], 1),
    "past a predicated wait": ([PRODUCT, f"@P0 {WAIT}", WRITE], 1),
    "by a wide load": ([PRODUCT, "LDS.64 R7, [R2]", "LDS.128 R4, [R2]"], 1),
    "read by a store": ([PRODUCT, "STS [R8], R9"], 0),
    "in shared memory": ([PRODUCT.replace("R8, ", ""), WRITE], 0),
}


@pytest.mark.parametrize("instructions, hazards", LISTINGS.values(), ids=LISTINGS)
def test_the_scan_tells_safe_writes_from_hazards(instructions, hazards):
    lines = [f"/*{16 * place:04x}*/ {text} ;" for place, text in enumerate([*instructions, "EXIT"])]
    assert len(register_hazards("\n".join(lines))) == hazards


def test_the_oldest_triton_allowed_and_the_images_are_scanned():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (oldest,) = re.findall(r"triton>=([\d.]+)", " ".join(needs))
    (torch,) = re.findall(r"ARG TORCH=(.*)", (ROOT / "infra/Dockerfile").read_text())
    assert {f"{oldest}.0", TRITON_OF_TORCH[torch]} <= set(RELEASES)


def scan(release, extent):
    folder = ROOT / f".venv/triton-{release}"
    if not folder.exists():
        missing(f"Triton {release} is not installed: run make test-hazards")
    reports = run_compiler("hopper", extent, triton=folder)
    assert {report["triton"] for report in reports} == {release}
    assert all(report["tensor_core"] == ["wgmma.mma_async"] for report in reports)
    return [(report["arguments"], report["hazards"]) for report in reports if report["hazards"]]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_no_release_overwrites_an_operand(release):
    assert scan(release, os.environ.get("HAZARDS", "sample")) == []


@pytest.mark.slow
@pytest.mark.parametrize("release", ["3.6.0", "3.7.1"])
def test_the_scan_fails_without_the_wait(release):
    assert scan(release, "unguarded")
