"""Random inputs for kernels, for the start-up check, the tests and the benchmarks."""

from dataclasses import replace

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, Format, Weight

_FP8_MAGNITUDE = 0x7F  # all set: NaN
_TYPICAL_VALUE = {Encoding.FP8: 100.0, Encoding.FP4: 3.0, Encoding.E8P: 1.0}


def random_weight(form: Format, outputs: int, inputs: int, generator: torch.Generator) -> Weight:
    """A weight that uses every code and zero point, and keeps unit inputs near unit size."""

    def integers(below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=generator, dtype=torch.uint8)

    if form.encoding is Encoding.FLOAT:
        assert form.float_dtype is not None
        matrix = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        return Weight.dense(matrix.to(form.float_dtype))

    codes = integers(256, outputs, -(-inputs * form.bits // 8))
    if form.encoding is Encoding.FP8:
        codes[codes & _FP8_MAGNITUDE == _FP8_MAGNITUDE] -= 1
    groups = -(-inputs // (form.group_size or inputs))
    typical = _TYPICAL_VALUE.get(form.encoding, 2**form.bits / 3)
    scales = (0.5 + torch.rand(outputs, groups, generator=generator)) / (typical * inputs**0.5)
    zeros = form.shared_zero
    weight = Weight(
        form.encoding,
        form.bits,
        inputs,
        codes,
        scales.where(integers(4, outputs, groups) > 0, -scales),  # some quantizers write both signs
        integers(2**form.bits, outputs, groups) if zeros is None else zeros,
        form.group_size,
        torch.randperm(inputs, generator=generator).int() if form.reordered else None,
        rotation=form.rotation,
    )
    if form.encoding is Encoding.FP4:
        return _with_global_scales(weight, generator)
    return _with_multipliers(weight, generator) if form.two_level else weight


def _with_global_scales(weight: Weight, generator: torch.Generator) -> Weight:
    """As in NVFP4, the groups' scales are FP8 values."""
    assert weight.scales is not None
    largest = weight.scales.abs().amax(1, keepdim=True)
    units = largest * (1 + torch.rand(largest.shape, generator=generator)) / 448
    scales = (weight.scales / units).to(torch.float8_e4m3fn).bfloat16()
    return replace(weight, scales=scales, global_scales=units)


def _with_multipliers(weight: Weight, generator: torch.Generator) -> Weight:
    """Each multiplier is random, up to the largest that its zero point allows."""
    assert weight.scales is not None
    zeros = torch.as_tensor(weight.zeros).float()
    largest = 127 // torch.maximum(zeros, 15 - zeros)
    multipliers = 1 + (torch.rand(weight.scales.shape, generator=generator) * largest).floor()
    row_scales = weight.scales[:, :1] / 6
    return replace(weight, scales=multipliers * row_scales, row_scales=row_scales)
