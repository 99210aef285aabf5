"""The C kernels' int8 and int16 products never overflow, and round no more than the docs say."""

import pytest
import torch

from batchmill.kernels import hadamard
from batchmill.kernels.ops.linear import Projection, dequantize
from batchmill.kernels.weights import Encoding, Weight


@pytest.fixture
def backend(backend):
    if backend.name != "cpu":
        pytest.skip("only the C kernels add integers")
    return backend


def relative_errors(found, matrix, x):
    """Each row's distance from the exact product, as a share of its length."""
    exact = x.double() @ matrix.double().T
    return (found.double() - exact).norm(dim=1) / exact.norm(dim=1)


def product_errors(backend, matrix, x):
    return relative_errors(backend.make(Projection(Weight.dense(matrix)))(x), matrix, x)


@pytest.mark.parametrize("inputs", [32, 1056, 28672])
@pytest.mark.parametrize("largest", [50, 57, 127])
def test_int8_sums_hold_when_inputs_line_up_with_weights(backend, generator, inputs, largest):
    """Row n of x is row n of W, so no sum could be larger. Then the same with one input far out."""
    signs = torch.randint(2, (6, inputs), generator=generator) * 2 - 1
    signs[0], signs[1] = 1, -1
    codes = (128 + largest * signs).to(torch.uint8)
    weight = Weight(Encoding.INT, 8, inputs, codes, torch.ones(6, 1), zeros=128)
    spiked = signs.float()
    spiked[:, 0] *= 1e6
    x = torch.cat([signs.float(), -signs.float(), spiked])
    found, expected = backend.make(Projection(weight))(x), x @ dequantize(weight).T
    assert ((found - expected).abs().amax(1) / expected.abs().amax(1)).max() < 0.03


@pytest.mark.parametrize(
    "width, inputs", [(16, 48), (32, 96), (128, 384), (512, 512), (2048, 4096)]
)
def test_rotated_inputs_that_need_no_rounding_give_the_exact_sum(backend, generator, width, inputs):
    if "avx512" not in backend.isa or backend.dtype == torch.float32:
        pytest.skip("only VNNI sums a whole row in integers")
    codes = torch.randint(256, (70, inputs), generator=generator, dtype=torch.uint8)
    integers = torch.randint(-127, 128, (7, inputs), generator=generator).float()
    codes[0], integers[0], integers[:, 0] = 255, 127, 127
    weight = Weight(Encoding.INT, 8, inputs, codes, torch.ones(70, 1), zeros=128, rotation=width)
    found = backend.make(Projection(weight))(hadamard.unrotate(integers, width))
    exact = integers.double() @ (codes.double() - 128).T
    torch.testing.assert_close(found.double(), exact, rtol=1e-6, atol=0)  # the scale is near 1


# These use float16 weights, which every instruction set but `portable` multiplies as int16.


@pytest.mark.parametrize("inputs", [1, 2, 3, 33, 1056, 32768, 32769])
def test_int16_sums_hold_when_inputs_line_up_with_weights(backend, generator, inputs):
    matrix = torch.randn(6, inputs, generator=generator).half()
    matrix[0], matrix[1], matrix[2] = 1, -1, matrix[2].sign()
    matrix[3, 0], matrix[4, :2] = 6e4, -6e4
    for column in matrix.split(1):  # alone, or a larger one's result would hide its error
        assert product_errors(backend, column, torch.cat([column, -column]).float()).max() < 0.005


@pytest.mark.parametrize("inputs", [576, 14336])
@pytest.mark.parametrize("outlier", [1, 30, 1e4])
def test_an_int16_result_lies_nearer_than_one_from_bfloat16_inputs(
    backend, generator, inputs, outlier
):
    matrix = torch.randn(64, inputs, generator=generator).half()
    x = torch.randn(16, inputs, generator=generator)
    x[:, 5:9] *= outlier
    from_bfloat16 = relative_errors(x.bfloat16().double() @ matrix.double().T, matrix, x)
    assert product_errors(backend, matrix, x).mean() < from_bfloat16.mean()


@pytest.mark.parametrize("outlier", [200, 1000, 10_000])
def test_an_ignored_outlier_costs_the_other_inputs_in_proportion(backend, generator, outlier):
    """The worst case of one step for a row: the input that sets it adds nothing to the result."""
    matrix = torch.randn(64, 576, generator=generator).half()
    x = torch.randn(16, 576, generator=generator)
    matrix[:, 5], x[:, 5] = 0, outlier
    assert product_errors(backend, matrix, x).mean() < outlier * 1e-5


@pytest.mark.parametrize("weight_size, input_size", [(1e-25, 1e25), (1e25, 1e-25), (1, 1e-30)])
def test_any_size_of_weights_and_inputs_keeps_its_precision(
    backend, generator, weight_size, input_size
):
    matrix = (weight_size * torch.randn(40, 200, generator=generator)).bfloat16()
    matrix[7] = 0
    x = input_size * torch.randn(5, 200, generator=generator)
    assert product_errors(backend, matrix, x).max() < 0.003
