"""The kernels compile for each card, into machine code that fits it. No GPU is needed."""

import os

import pytest

from testkit.offline_gpu import DTYPES, SHARED_MEMORY
from testkit.offline_gpu.checks import COMMON_KERNELS, LARGE_TENSORS, compilation_faults

every_card = pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)


@pytest.mark.slow
@every_card
def test_a_sample_of_variants_compiles(capability: int) -> None:
    assert compilation_faults(capability, "sample") == []


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_variant_compiles(capability: int, dtype: str) -> None:
    assert compilation_faults(capability, dtype) == []


@pytest.mark.slow
@every_card
def test_the_flagships_variants_compile(capability: int) -> None:
    if os.environ.get("FLAGSHIPS") == "all":
        assert compilation_faults(capability, "flagships", LARGE_TENSORS) == []
    else:
        uncommon = LARGE_TENSORS.keys() - COMMON_KERNELS
        assert compilation_faults(capability, "flagship-sample", uncommon) == []
