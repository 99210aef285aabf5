"""Every back end's matrix products agree with the reference."""

from dataclasses import replace

import pytest
import torch

from batchmill.kernels.ops.linear import Projection, dequantize
from batchmill.kernels.samples import random_weight
from batchmill.kernels.weights import Encoding, Weight, pack_bits
from testkit.kernels import (
    CPU,
    FORMATS,
    MAIN_FORMATS,
    assert_close,
    assert_same_bits,
    dense,
    fp4,
    integer,
    random_norm,
    served,
    tolerance,
)

every_format = pytest.mark.parametrize("form", FORMATS, ids=str)
main_formats = pytest.mark.parametrize("form", MAIN_FORMATS, ids=str)


def check(backend, reference, projection, x):
    found = backend.make(projection)(x.to(backend.device))
    allowed = tolerance(backend, form=projection.weight.format)
    assert_close(found, reference.make(projection)(x.cpu()), allowed)
    return found


@every_format
def test_each_format_matches_the_reference(backend, reference, generator, form):
    projection = Projection(random_weight(form, 70, 328, generator))
    check(backend, reference, projection, torch.randn(37, 328, generator=generator))


@every_format
def test_each_format_matches_at_aligned_sizes_in_the_served_type(
    backend, reference, generator, form
):
    projection = Projection(random_weight(form, 64, 384, generator))
    check(backend, reference, projection, served(backend, torch.randn(5, 384, generator=generator)))


@pytest.mark.parametrize("group_size", [16, 32, 48, 320, None])  # ranks cut groups to any size
def test_fp4_keeps_its_scales_apart_along_a_long_row(backend, reference, generator, group_size):
    weight = random_weight(fp4(group_size), 70, 1104, generator)
    check(backend, reference, Projection(weight), torch.randn(7, 1104, generator=generator))


@main_formats
@pytest.mark.parametrize("rows, outputs, inputs", [(1, 1, 8), (2, 300, 128), (131, 23, 67)])
def test_awkward_shapes(backend, reference, generator, form, rows, outputs, inputs):
    weight = random_weight(form, outputs, inputs, generator)
    bias = torch.full((outputs,), 3.0)  # keeps a lone output away from zero
    x = torch.randn(rows, inputs, generator=generator)
    check(backend, reference, Projection(weight, bias), x)


@main_formats
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_norm_bias_and_gate_are_applied(backend, reference, generator, form, gated):
    weight = random_weight(form, 278, 96, generator)
    bias = torch.randn(278, generator=generator)
    x = 1e6 * torch.randn(5, 96, generator=generator)  # a residual stream far beyond float16
    check(backend, reference, Projection(weight, bias, random_norm(96, generator), gated), x)


@main_formats
def test_add_to_leaves_the_residual_stream_unrounded(backend, generator, form):
    weight = random_weight(form, 50, 64, generator)
    projection = Projection(weight, torch.randn(50, generator=generator) + 1e5)
    x = torch.randn(7, 64, generator=generator).to(backend.device)
    product = backend.make(replace(projection, float32_output=True))(x)
    assert product.dtype == torch.float32
    before = 1e4 * torch.randn(9, 50, generator=generator)
    residual = before.to(backend.device, copy=True)
    backend.make(projection).add_to(residual[:7], x, 0.22)
    assert_close(residual[:7], before[:7] + 0.22 * product.cpu(), 3e-7)
    assert_same_bits(residual[7:], before[7:])


@pytest.mark.parametrize("form", [dense(torch.float32), dense(torch.bfloat16)], ids=str)
def test_full_precision_rounds_nothing(backend, reference, generator, form):
    weight = random_weight(form, 8, 200, generator)
    projection = Projection(weight, norm=random_norm(200, generator), full_precision=True)
    x = torch.randn(19, 200, generator=generator)
    found = backend.make(projection)(x.to(backend.device))
    assert_close(found, reference.make(projection)(x), 1e-5)


@pytest.mark.parametrize("form", [f for f in FORMATS if f.float_dtype is None], ids=str)
def test_every_code_is_unpacked_in_its_place(backend, generator, form):
    weight = random_weight(form, 32, 128, generator)
    found = backend.make(Projection(weight))(torch.eye(128, device=backend.device))
    assert_close(found.T, dequantize(weight), tolerance(backend) / 2)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_most_extreme_codes_do_not_saturate(backend, reference, bits):
    top = (1 << bits) - 1
    codes = torch.tensor([top, 0]).repeat_interleave(256).view(2, 256)
    zeros = torch.tensor([[0, 0], [top, top]], dtype=torch.uint8)
    scales = torch.full((2, 2), 0.5 / top)
    weight = Weight(Encoding.INT, bits, 256, pack_bits(codes, bits), scales, zeros, 128)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    check(backend, reference, Projection(weight), x)


@pytest.mark.parametrize("form", [integer(8), integer(4, 32)], ids=str)
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_scales_may_lie_outside_the_range_of_float16(backend, reference, generator, form, size):
    weight = random_weight(form, 16, 64, generator)
    projection = Projection(replace(weight, scales=weight.scales * size), float32_output=True)
    check(backend, reference, projection, torch.randn(3, 64, generator=generator))


@main_formats
def test_a_row_of_zeros_gives_zeros(backend, generator, form):
    projection = Projection(random_weight(form, 16, 64, generator), norm=random_norm(64, generator))
    assert not backend.make(projection)(torch.zeros(2, 64, device=backend.device)).any()


@main_formats
def test_a_bad_row_shows_and_harms_no_other(any_backend, generator, form):
    linear = any_backend.make(Projection(random_weight(form, 24, 72, generator)))
    x = torch.randn(6, 72, generator=generator).to(any_backend.device)
    clean = linear(x)
    x[1, 0], x[4, 71] = torch.nan, torch.inf
    found = linear(x)
    assert not found[[1, 4]].isfinite().any()
    assert_same_bits(found[[0, 2, 3, 5]], clean[[0, 2, 3, 5]])


@pytest.mark.parametrize("form", [*MAIN_FORMATS, integer(3, 64)], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(any_backend, generator, form):
    weight = random_weight(form, 48, 136, generator)
    bias = torch.randn(48, generator=generator)
    linear = any_backend.make(Projection(weight, bias, random_norm(136, generator), gated=True))
    x = torch.randn(135, 136, generator=generator).to(any_backend.device)
    together = linear(x)
    for count in (1, 3, 41):
        rows = torch.randperm(135, generator=generator)[:count]
        assert_same_bits(linear(x[rows]), together[rows])


@main_formats
def test_each_branch_gives_a_row_the_same_bits(backend, generator, form):
    outputs, inputs = (32, 64) if backend.device == CPU else (4096, 1024)  # a GPU's large tiles
    linear = backend.make(Projection(random_weight(form, outputs, inputs, generator)))
    x = torch.randn(max(backend.branch_rows), inputs, generator=generator).to(backend.device)

    def run(rows):
        residual = torch.ones(rows, outputs, device=backend.device)
        linear.add_to(residual, x[-rows:], 0.22)
        return linear(x[-rows:])[-1], residual[-1]

    alone = run(1)
    for rows in backend.branch_rows:
        for found, expected in zip(run(rows), alone, strict=True):
            assert_same_bits(found, expected)
