"""Every back end's routing, grouped products and mixing agree with the reference."""

import pytest
import torch

from batchmill.kernels.activations import Activation
from batchmill.kernels.ops.linear import GroupedProjection
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.samples import random_weight
from batchmill.kernels.weights import Weight
from testkit.kernels import (
    CPU,
    E8P,
    MAIN_FORMATS,
    assert_close,
    assert_same_bits,
    fp8,
    integer,
    served,
    tolerance,
)


def random_choices(tokens, experts, slots, generator):
    return torch.rand(tokens, experts, generator=generator).argsort(1)[:, :slots].int().contiguous()


def check(backend, reference, weights, gated, x, choices, *more):
    options = weights, gated, choices.shape[1], *more
    found = backend.make(GroupedProjection(*options))(
        x.to(backend.device), choices.to(backend.device)
    )
    expected = reference.make(GroupedProjection(*options))(x.cpu(), choices)
    assert_close(found, expected, tolerance(backend, form=weights[0].format))


@pytest.mark.parametrize("form", [*MAIN_FORMATS, integer(3, 32), fp8(), E8P], ids=str)
@pytest.mark.parametrize("gated", [True, False], ids=["row-per-token", "row-per-pair"])
def test_each_pair_meets_its_own_expert(backend, reference, generator, form, gated):
    weights = [random_weight(form, 76, 72, generator) for _ in range(3)]
    x = torch.randn(11 if gated else 22, 72, generator=generator)
    check(backend, reference, weights, gated, x, random_choices(11, 3, 2, generator))


@pytest.mark.parametrize("form", MAIN_FORMATS, ids=str)
def test_many_experts_at_aligned_sizes_in_the_served_type(backend, reference, generator, form):
    weights = [random_weight(form, 16, 128, generator) for _ in range(33)]
    x = served(backend, torch.randn(4, 128, generator=generator))
    check(backend, reference, weights, False, x, torch.tensor([[32, 0], [7, 32]]).int())


@pytest.mark.parametrize("gated", [True, False], ids=["clamped", "plain"])
def test_each_expert_has_its_own_bias(backend, reference, generator, gated):
    weights = [random_weight(MAIN_FORMATS[0], 76, 72, generator) for _ in range(3)]
    x, biases = torch.randn(11, 72, generator=generator), torch.randn(3, 76, generator=generator)
    choices, clamped = random_choices(11, 3, 2, generator), Activation(1.702, limit=1.5, offset=1.0)
    check(backend, reference, weights, gated, x, choices, clamped, biases)


@pytest.mark.parametrize("tokens", [1, 1100])
def test_a_few_experts_may_get_all_the_tokens(backend, reference, generator, tokens):
    weights = [random_weight(MAIN_FORMATS[0], 16, 32, generator) for _ in range(6)]
    choices = torch.tensor([[5, 1]], dtype=torch.int32).repeat(tokens, 1)
    check(backend, reference, weights, False, torch.randn(tokens, 32, generator=generator), choices)


def test_outputs_may_lie_beyond_the_range_of_float16(backend, reference, generator):
    weights = [Weight.dense(1e3 * torch.randn(16, 32, generator=generator)) for _ in range(2)]
    x = 1e3 * torch.randn(3, 32, generator=generator)
    check(backend, reference, weights, False, x, random_choices(3, 2, 2, generator))


@pytest.mark.parametrize("form", MAIN_FORMATS, ids=str)
def test_a_pair_has_the_same_bits_whatever_its_neighbours(any_backend, generator, form):
    weights = [random_weight(form, 32, 72, generator) for _ in range(3)]
    kernel = any_backend.make(GroupedProjection(weights, True, 2))
    x = torch.randn(60, 72, generator=generator).to(any_backend.device)
    x[::2] = torch.nan
    choices = random_choices(60, 3, 2, generator).to(any_backend.device)
    together = kernel(x, choices).view(60, 2, 16)
    assert together[1::2].isfinite().all()
    for rows in ([59], [31, 5, 17]):
        assert_same_bits(kernel(x[rows], choices[rows]), together[rows].flatten(0, 1))


@pytest.mark.parametrize("form", [MAIN_FORMATS[0], integer(4, 64)], ids=str)
def test_each_branch_gives_a_pair_the_same_bits(backend, generator, form):
    outputs, inputs = (32, 64) if backend.device == CPU else (4096, 512)  # a GPU's large tiles
    weights = [random_weight(form, outputs, inputs, generator) for _ in range(3)]
    kernel, most = backend.make(GroupedProjection(weights, True, 2)), max(backend.branch_rows)
    x = torch.randn(most, inputs, generator=generator).to(backend.device)
    choices = random_choices(most, 3, 2, generator).to(backend.device)
    alone = kernel(x[:1], choices[:1])
    for rows in backend.branch_rows:
        assert_same_bits(kernel(x[:rows], choices[:rows])[:2], alone)


@pytest.mark.parametrize(
    "experts, slots, renormalize", [(8, 2, True), (60, 4, False), (128, 8, True), (3, 3, False)]
)
def test_routing_matches_the_reference(backend, reference, generator, experts, slots, renormalize):
    logits = 3 * torch.randn(21, experts, generator=generator)
    logits[:5] = logits[:5].round()  # ties
    logits[5], logits[6] = 0, 1e30 * logits[6]
    chosen, routing_weights = backend.make(RouterSpec(experts, slots, renormalize, None)).route(
        logits.to(backend.device)
    )
    expected, expected_weights = reference.make(
        RouterSpec(experts, slots, renormalize, None)
    ).route(logits)
    assert_same_bits(chosen, expected)
    assert_close(routing_weights, expected_weights, 1e-5)


@pytest.mark.parametrize("renormalize", [True, False])
def test_a_sigmoid_routers_bias_sways_the_choice_alone(any_backend, renormalize):
    logits = torch.tensor([[2.0, 1.0, 0.0, 1.0, 1.0], [-200.0] * 5])
    spec = RouterSpec(5, 2, renormalize, None, torch.tensor([-1.0, 0, 1, 0, 0]))
    chosen, weights = any_backend.make(spec).route(logits.to(any_backend.device))
    assert chosen.tolist() == [[2, 1], [2, 1]]
    expected = logits[:, [2, 1]].sigmoid()
    expected[0] /= expected[0].sum() if renormalize else 1
    torch.testing.assert_close(weights.cpu(), expected)


def test_a_bad_row_gets_valid_experts_and_no_weights(any_backend, generator):
    router = any_backend.make(RouterSpec(6, 2, True, None))
    logits = torch.randn(5, 6, generator=generator).to(any_backend.device)
    logits[0], logits[1, 2], logits[2, 5], logits[3, 0] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    chosen, routing_weights = router.route(logits)
    assert ((chosen >= 0) & (chosen < 6)).all()
    assert routing_weights[:4].isnan().all()
    for found, alone in zip(
        (chosen, routing_weights), router.route(logits[4:].clone()), strict=True
    ):
        assert_same_bits(found[4:], alone)


@pytest.mark.parametrize("width, as_served", [(37, False), (4112, False), (4112, True)])
def test_mixing_adds_each_slot_by_its_share(backend, reference, generator, width, as_served):
    before = torch.randn(5, width, generator=generator)
    outputs = torch.randn(15, width, generator=generator)
    outputs = served(backend, outputs) if as_served else outputs
    routing_weights = torch.rand(5, 3, generator=generator)

    def mix(router, device, first):
        residual = before[first:].to(device, copy=True)
        rest = (outputs[3 * first :].to(device), routing_weights[first:].to(device))
        router.add_to(residual, *rest, 0.22)
        return residual

    found = mix(backend.make(RouterSpec(4, 3, True, width)), backend.device, 0)
    assert_close(
        found, mix(reference.make(RouterSpec(4, 3, True, width)), reference.device, 0), 1e-6
    )
    assert_same_bits(mix(backend.make(RouterSpec(4, 3, True, width)), backend.device, 4), found[4:])
