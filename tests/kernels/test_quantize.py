import pytest
import torch

from batchmill.kernels.quantize import quantize
from batchmill.kernels.reference.linear import dequantize


def plainly_rounded(matrix):
    groups = matrix.view(len(matrix), -1, 32)
    low, high = groups.amin(2, True), groups.amax(2, True)
    step = (high - low) / 15
    zero = (-low / step).round()
    return (((groups / step).round().add(zero).clamp(0, 15) - zero) * step).view_as(matrix)


def test_int8_is_within_half_a_step_and_uses_most_of_its_range(generator):
    matrix = torch.randn(600, 500, generator=generator) * torch.logspace(-8, 8, 600)[:, None]
    weight = quantize(matrix, "int8")
    assert ((dequantize(weight) - matrix).abs() <= 0.5001 * weight.scales).all()
    assert (matrix.abs().amax(1, True) / weight.scales).mean() > 110


def test_int4_is_nearer_than_plain_rounding_and_does_not_shrink(generator):
    matrix = torch.randn(600, 512, generator=generator)
    found = dequantize(quantize(matrix, "int4"))
    assert (found - matrix).norm() < 0.97 * (plainly_rounded(matrix) - matrix).norm()
    assert float((found * matrix).sum() / matrix.square().sum()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_zeros_constants_and_a_ragged_width_survive(scheme):
    matrix = torch.tensor([[0.0] * 37, [3.0] * 37, [-0.5] * 37, [0.0] * 36 + [7.0]])
    torch.testing.assert_close(dequantize(quantize(matrix, scheme)), matrix, rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_rows_codes_do_not_depend_on_the_other_rows(scheme, generator):
    matrix = torch.randn(700, 576, generator=generator).bfloat16()
    whole, part = (dequantize(quantize(rows, scheme)) for rows in (matrix, matrix[301:]))
    assert whole[301:].equal(part)
