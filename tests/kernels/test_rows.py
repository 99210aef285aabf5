"""Every back end's RMSNorm and gated activation agree with the reference."""

import pytest
import torch

from batchmill.kernels.activations import GELU_TANH, SIGMOID, Activation
from batchmill.kernels.ops.rows import GatedActivation, SoftCap
from testkit.kernels import assert_close, assert_same_bits, random_norm, served

widths = pytest.mark.parametrize("width", [1, 123, 5120])


@widths
def test_rms_norm_matches_the_reference_at_any_size(backend, reference, generator, width):
    norm = random_norm(width, generator)
    sizes = torch.tensor([0, 1e-20, 1e-3, 1, 1e5, 1e15])[:, None]
    x = sizes * torch.randn(6, width, generator=generator)
    found = backend.make(norm)(x.to(backend.device))
    assert found.dtype == torch.float32
    assert_close(found, reference.make(norm)(x), 2e-6)


def test_a_row_whose_squares_overflow_is_not_normed_to_zeros(any_backend, generator):
    x = torch.ones(4, 40, device=any_backend.device)
    x[0, 3], x[1, 39], x[2, 0] = 1e30, torch.inf, torch.nan
    found = any_backend.make(random_norm(40, generator))(x)
    assert found[:3].isnan().all()
    assert found[3].isfinite().all()


@widths
def test_gated_activation_matches_the_reference(backend, reference, generator, width):
    x = 3 * torch.randn(7, 2 * width, generator=generator)
    x[0, :width], x[1, :width], x[2] = -1e4, 1e4, 0
    found = backend.make(GatedActivation(width))(x.to(backend.device))
    torch.testing.assert_close(
        found.cpu(), reference.make(GatedActivation(width))(x), rtol=1e-5, atol=1e-9
    )


FORMULAS = {
    GELU_TANH: lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u,
    SIGMOID: lambda g, u: g.sigmoid() * u,
    Activation(1.702, limit=7.0, offset=1.0): lambda g, u: (
        g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1)
    ),
}


@pytest.mark.parametrize("activation", FORMULAS, ids=["gelu", "sigmoid", "clamped"])
def test_each_activation_matches_its_formula_and_keeps_a_nan(any_backend, generator, activation):
    x = 5 * torch.randn(5, 2 * 37, generator=generator)
    x[0, :37], x[1, :37], x[2, 0], x[3, 40] = -1e4, 1e4, torch.nan, torch.nan
    found = any_backend.make(GatedActivation(37, activation))(x.to(any_backend.device))
    expected = FORMULAS[activation](*x.double().chunk(2, 1)).float()
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_the_soft_cap_is_a_tanh_that_hides_no_infinity(any_backend, generator):
    x = 40 * torch.randn(3, 4500, generator=generator)
    x[0, :4] = torch.tensor([1e30, -1e30, torch.inf, -torch.inf])
    found = any_backend.make(SoftCap(4500, 30.0))(x.to(any_backend.device))
    expected = (30 * (x / 30).tanh()).where(x.isfinite(), torch.nan)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2e-5, equal_nan=True)


def test_gated_activation_rounds_only_its_result(backend, reference, generator):
    x = served(backend, 3 * torch.randn(7, 256, generator=generator))
    expected = reference.make(GatedActivation(128))(x.cpu()).to(x.dtype)
    torch.testing.assert_close(backend.make(GatedActivation(128))(x).cpu(), expected)


@pytest.mark.parametrize("width", [246, 5120])
def test_a_row_has_the_same_bits_in_any_batch(any_backend, generator, width):
    x = torch.randn(35, width, generator=generator).to(any_backend.device)
    norm = random_norm(width, generator)
    for kernel in (any_backend.make(norm), any_backend.make(GatedActivation(width // 2))):
        together = kernel(x)
        for rows in ([34], [9, 2, 33]):
            assert_same_bits(kernel(x[rows]), together[rows])
