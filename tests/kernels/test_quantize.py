from functools import partial

import pytest
import torch

from batchmill.kernels import hadamard
from batchmill.kernels import quantize as quantizing
from batchmill.kernels.ops.linear import dequantize
from batchmill.kernels.reference_quantizer import ReferenceQuantizer


def as_on_a_gpu(matrix, scheme, sizes=None):
    if scheme == "int4":
        return quantizing.int4_for_gpu(matrix, sizes)
    return QUANTIZERS["reference"](matrix, scheme, sizes)


QUANTIZERS = {
    "fastest": quantizing.quantize,
    "reference": partial(quantizing.quantize, quantizer=ReferenceQuantizer()),
    "gpu": as_on_a_gpu,
}


@pytest.fixture(params=QUANTIZERS)
def quantize(request):
    return QUANTIZERS[request.param]


def plainly_rounded(matrix):
    groups = matrix.view(len(matrix), -1, 32)
    low, high = groups.amin(2, True), groups.amax(2, True)
    step = (high - low) / 15
    zero = (-low / step).round()
    return (((groups / step).round().add(zero).clamp(0, 15) - zero) * step).view_as(matrix)


@pytest.mark.parametrize("inputs, width", [(500, 1), (576, 64), (4096, 2048)])
def test_int8_is_within_half_a_step_and_uses_most_of_its_range(quantize, generator, inputs, width):
    matrix = torch.randn(600, inputs, generator=generator) * torch.logspace(-8, 8, 600)[:, None]
    weight = quantize(matrix, "int8")
    errors = hadamard.rotate(dequantize(weight) - matrix, width)
    assert weight.rotation == width
    assert (errors.abs() <= 0.5001 * weight.scales).all()
    assert (hadamard.rotate(matrix, width).abs().amax(1, True) / weight.scales).mean() > 110


def test_int8_is_as_near_with_an_outlier_or_a_mean_in_each_row(quantize, generator):
    matrix = torch.randn(40, 2048, generator=generator)
    matrix[:20, 5], matrix[20:] = 50, matrix[20:] + 3
    original = matrix.clone()
    errors = dequantize(quantize(matrix, "int8")) - matrix
    assert matrix.equal(original)
    assert (errors.norm(dim=1) / matrix.norm(dim=1)).max() < 0.011  # a Gaussian row's is 0.009


def test_fp8_keeps_three_bits_after_the_first(generator):
    matrix = torch.randn(50, 500, generator=generator) * torch.logspace(-8, 8, 50)[:, None]
    weight = quantizing.quantize(matrix, "fp8")
    half_steps = torch.maximum(matrix.abs() / 16, weight.scales / 1024)
    assert ((dequantize(weight) - matrix).abs() <= 1.0001 * half_steps).all()


def test_int4_is_nearer_than_plain_rounding_and_does_not_shrink(quantize, generator):
    matrix = torch.randn(600, 512, generator=generator)
    found = dequantize(quantize(matrix, "int4"))
    assert (found - matrix).norm() < 0.97 * (plainly_rounded(matrix) - matrix).norm()
    assert float((found * matrix).sum() / matrix.square().sum()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["fastest", "reference"])
def test_int4_keeps_the_promise_of_its_units(name, generator):
    """Heavy tails, runs all of one sign, and runs that span the whole byte."""
    matrix = torch.randn(400, 256, generator=generator) ** 3
    matrix[100:200] = matrix[100:200].abs()
    matrix[200:300, 0], matrix[200:300, 1] = 1000, -1000
    weight = QUANTIZERS[name](matrix, "int4")
    multipliers = weight.scales / weight.row_scales
    torch.testing.assert_close(multipliers, multipliers.round().clamp(1, 17))
    assert 120 <= (dequantize(weight) / weight.row_scales).round().abs().max() <= 127


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("spoiled", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(quantize, scheme, spoiled, generator):
    matrix = torch.randn(3, 64, generator=generator)
    matrix[1, 40] = spoiled
    assert dequantize(quantize(matrix, scheme)).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_zeros_constants_and_a_ragged_width_survive(quantize, scheme):
    matrix = torch.tensor([[0.0] * 37, [3.0] * 37, [-0.5] * 37, [0.0] * 36 + [7.0]])
    torch.testing.assert_close(dequantize(quantize(matrix, scheme)), matrix, rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_rows_codes_do_not_depend_on_the_other_rows(quantize, scheme, generator):
    matrix = torch.randn(700, 576, generator=generator).bfloat16()
    whole, part = (dequantize(quantize(rows, scheme)) for rows in (matrix, matrix[301:]))
    assert whole[301:].equal(part)


def test_int4_is_nearer_on_the_inputs_that_are_large(quantize, generator):
    matrix = torch.randn(600, 512, generator=generator)
    sizes = torch.randn(512, generator=generator).exp()
    blind, told = (dequantize(quantize(matrix, "int4", hint)) - matrix for hint in (None, sizes))
    assert (told * sizes).norm() < 0.9 * (blind * sizes).norm()


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_c_gives_the_references_codes_but_for_ties(scheme, generator):
    matrix, sizes = (
        torch.randn(300, 1024, generator=generator),
        torch.rand(1024, generator=generator),
    )
    reference = ReferenceQuantizer()
    reference.bounds_norms = quantizing._fastest_quantizer(matrix.device).bounds_norms
    ours, plain = (quantizing.quantize(matrix, scheme, sizes, q) for q in (None, reference))
    assert (ours.codes != plain.codes).float().mean() < 0.001
    importance = (sizes**2 / (sizes**2).mean()).clamp(min=0.01)
    errors = [((dequantize(w) - matrix) ** 2 * importance).sum(1) for w in (ours, plain)]
    torch.testing.assert_close(*errors, rtol=1e-4, atol=0)  # either side of a tie is as good
