"""The kernels compile for Hopper, into machine code that fits it. No GPU is needed."""

from testkit.offline_gpu.checks import compilation_faults, every_extent


@every_extent
def test_kernels_compile_for_sm_90(extent):
    assert compilation_faults(90, extent) == []
