"""The start-up check runs every variant of a kernel that the engine goes on to launch."""

import pytest

from testkit.offline_gpu.checks import COMMON_KERNELS, LARGE_TENSORS, run_compiler

# Cards differ only in their tiles, so each card is tried in one type.
SETUPS = [(90, "bfloat16"), (89, "float16"), (80, "float32")]


@pytest.mark.slow
@pytest.mark.parametrize("capability, dtype", SETUPS)
def test_the_variants_checked_cover_those_launched(capability, dtype):
    (cases,) = run_compiler("unchecked", capability, dtype)
    for name, variants in cases.items():
        assert set(variants["launched"]) > COMMON_KERNELS, name
        assert variants["unchecked"] == [], name
    assert {name for case in cases.values() for name in case["launched"]} > set(LARGE_TENSORS)
