"""The kernels compile for each card, into machine code that fits it. No GPU is needed."""

import pytest

from testkit.offline_gpu import DTYPES, SHARED_MEMORY
from testkit.offline_gpu.checks import compilation_faults

every_card = pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)


@every_card
def test_a_sample_of_variants_compiles(capability: int) -> None:
    assert compilation_faults(capability, "sample") == []


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_variant_compiles(capability: int, dtype: str) -> None:
    assert compilation_faults(capability, dtype) == []
