"""Products on the 8-bit tensor cores: how rows are rounded, and that no tile changes a sum."""

import pytest
import torch

from batchmill.kernels import hadamard
from batchmill.kernels.gpu import tiles
from batchmill.kernels.gpu.linear import product_of
from batchmill.kernels.ops.linear import GroupedProjection, Projection, dequantize
from batchmill.kernels.samples import random_weight
from batchmill.kernels.select import choose_device, make_backend
from batchmill.kernels.weights import Encoding, Weight
from testkit.kernels import (
    assert_close,
    assert_same_bits,
    fp8,
    integer,
    random_norm,
    rotated,
    tolerance,
)
from testkit.tiles import tiles_of, with_one_tile

INPUTS = 320  # five blocks of 64, and not a whole number of tiles
INT8 = rotated(integer(8), INPUTS)
each_format = pytest.mark.parametrize("form", [INT8, fp8(), fp8(128)], ids=str)


@pytest.fixture(scope="module")
def triton():
    return make_backend("triton", choose_device("auto"), torch.float16)


def product(triton, weight, **options):
    kernel = triton.make(Projection(weight, float32_output=True, **options))
    if kernel.table == "packed" and weight.encoding is Encoding.FP8:
        pytest.skip("this card has no FP8 tensor cores")
    return kernel


def rounded(kernel, x):
    values, scales = kernel._prepare(x)
    return values.cpu().double()[:, : x.shape[1]], scales.cpu()[:, None]


@pytest.mark.parametrize("inputs", [INPUTS, 6144])  # a program takes the longer row in two parts
def test_rows_are_rotated_and_then_rounded_to_int8(triton, generator, inputs):
    weight = random_weight(rotated(integer(8), inputs), 16, inputs, generator)
    x = torch.randn(3, inputs, generator=generator) * torch.tensor([[1e-12], [1.0], [1e12]])
    x[1, 7], x[2, -7] = 1e3, 1e15
    values, scales = rounded(product(triton, weight), x.to(triton.device))
    assert values.abs().amax(1).tolist() == [127] * 3
    assert (values - hadamard.rotate(x, weight.rotation) / scales).abs().max() < 0.5001


def test_rows_are_rounded_to_fp8_as_torch_rounds_them(triton, generator):
    finite = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (finite[1:] + finite[:-1]) / 2
    row = torch.cat([finite, ties, ties * 1.001, ties * 0.999])
    x = torch.stack([row, -row])
    kernel = product(triton, random_weight(fp8(), 16, len(row), generator))
    values, _ = rounded(kernel, x.to(triton.device))
    assert values.equal(x.to(torch.float8_e4m3fn).double())


def test_integer_sums_are_exact(triton, generator):
    weight = random_weight(INT8, 70, INPUTS, generator)
    kernel = product(triton, weight)
    x = torch.randn(9, INPUTS, generator=generator).to(triton.device)
    values, scales = rounded(kernel, x)
    sums = values @ (weight.codes.double() - 128).T
    assert_same_bits(kernel(x), sums.float() * scales * weight.scales.T)


def test_a_sum_stays_exact_beyond_the_integers_of_float32(triton, generator):
    """The first half of the products climbs to 2 ** 25, and the second comes back to 127."""
    codes = torch.randint(248, 256, (16, 2048), generator=generator)
    codes = torch.cat([codes, 256 - codes.flip(1)], dim=1)
    codes[:, -1] += 1
    weight = Weight(Encoding.INT, 8, 4096, codes.byte(), torch.ones(16, 1), 128, rotation=16)
    x = hadamard.unrotate(torch.full((1, 4096), 127.0), 16).to(triton.device)
    kernel = product(triton, weight)
    assert kernel(x).cpu().equal(127 * rounded(kernel, x)[1].expand(1, 16))


@pytest.mark.parametrize("form", [fp8(), fp8(128), fp8(256)], ids=str)
def test_fp8_loses_no_more_than_the_rounding_of_its_rows(triton, generator, form):
    weight = random_weight(form, 70, INPUTS, generator)
    kernel = product(triton, weight)
    x = torch.randn(9, INPUTS, generator=generator).to(triton.device)
    values, scales = rounded(kernel, x)
    allowed = 1e-6 if triton.isa == tiles.INTERPRETER else 2**-9  # a card sums in about 14 bits
    assert_close(kernel(x), values * scales @ dequantize(weight).double().T, allowed)


@pytest.mark.parametrize("form", [INT8, fp8(128)], ids=str)
def test_every_tile_gives_the_same_bits(triton, generator, form):
    kernel = product(triton, random_weight(form, 48, INPUTS, generator))
    x = torch.randn(35, INPUTS, generator=generator).to(triton.device)
    card, expected = kernel.card, kernel(x)
    shapes = tiles.card_for("sm_90") if triton.isa == tiles.INTERPRETER else card
    listed = tiles_of(getattr(shapes, kernel.table))
    for tile in listed + [listed[0]._replace(depth=64)] * (form == INT8):
        kernel.card = with_one_tile(card, tile)
        assert_same_bits(kernel(x), expected)


@each_format
def test_norm_bias_and_gate_are_applied(triton, reference, generator, form):
    weight, bias = random_weight(form, 96, INPUTS, generator), torch.randn(96, generator=generator)
    projection = Projection(weight, bias, random_norm(INPUTS, generator), gated=True)
    x = 1e6 * torch.randn(5, INPUTS, generator=generator)
    found = triton.make(projection)(x.to(triton.device))
    assert_close(found, reference.make(projection)(x), tolerance(triton, form=form))


@each_format
def test_a_bad_row_shows_and_a_row_of_zeros_gives_zeros(triton, generator, form):
    kernel = product(triton, random_weight(form, 24, INPUTS, generator))
    x = torch.randn(6, INPUTS, generator=generator).to(triton.device)
    clean = kernel(x)
    x[1, 0], x[2, 100], x[4, -1], x[5] = torch.nan, -torch.inf, torch.inf, 0
    found = kernel(x)
    assert not found[[1, 2, 4]].isfinite().any() and not found[5].any()
    assert_same_bits(found[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize("form", [INT8, fp8(128)], ids=str)
@pytest.mark.parametrize("rows", [5, 10], ids=["row-per-token", "row-per-pair"])
def test_an_expert_gives_the_bits_of_its_matrix_alone(triton, generator, form, rows):
    weights = [random_weight(form, 16, INPUTS, generator) for _ in range(2)]
    x = torch.randn(rows, INPUTS, generator=generator).to(triton.device)
    choices = torch.tensor([[0, 1], [1, 0], [1, 0], [0, 1], [1, 0]]).int().to(triton.device)
    found = triton.make(GroupedProjection(weights, False, 2))(x, choices)
    pairs = x.repeat_interleave(10 // rows, dim=0)
    first, second = (product(triton, weight)(pairs) for weight in weights)
    assert_same_bits(found, second.where(choices.view(-1, 1) == 1, first))


@pytest.mark.parametrize("form", [INT8, fp8()], ids=str)
def test_full_precision_rounds_nothing(triton, reference, generator, form):
    projection = Projection(random_weight(form, 16, INPUTS, generator), full_precision=True)
    x = torch.randn(3, INPUTS, generator=generator)
    assert_close(triton.make(projection)(x.to(triton.device)), reference.make(projection)(x), 1e-5)


@pytest.mark.parametrize(
    "form, inputs, isa",
    [
        (fp8(), 128, "sm_80"),
        (fp8(64), 128, "sm_90"),
        (integer(8), 128, "sm_90"),
        (rotated(integer(8, 64), 128), 128, "sm_90"),
        (INT8, 2**17 + 64, "sm_90"),
    ],
    ids=["no FP8 cores", "small groups", "not rotated", "grouped", "could overflow"],
)
def test_other_weights_are_widened(generator, form, inputs, isa):
    weight = random_weight(form, 1, inputs, generator)
    assert product_of(weight, tiles.card_for(isa), torch.float16) == ("packed", torch.float16)
