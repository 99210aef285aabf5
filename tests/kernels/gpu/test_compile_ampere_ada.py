"""The kernels compile for Ampere and Ada, into machine code that fits them. No GPU is needed."""

import pytest

from testkit.offline_gpu.checks import compilation_faults, every_extent


@every_extent
@pytest.mark.parametrize("capability", [80, 89], ids="sm_{}".format)
def test_kernels_compile(capability, extent):
    assert compilation_faults(capability, extent) == []
