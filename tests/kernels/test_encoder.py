"""An encoder's kernels agree with torch's own operators, and give equal bits in any batch."""

import pytest
import torch
from torch.nn import functional

from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool, PackedSequences
from batchmill.kernels.ops.linear import Projection
from batchmill.kernels.ops.rows import LayerNorm
from batchmill.kernels.weights import Weight
from testkit.kernels import assert_close, assert_same_bits, served, tolerance

LENGTHS = [5, 1, 64, 131, 2, 33]


def run(backend, spec, parts):
    sequences = PackedSequences.of([len(part) for part in parts], backend.device)
    return backend.make(spec)(torch.cat(parts).to(backend.device), sequences).cpu()


def attention(spec, qkv):
    heads = qkv.cpu().double().view(len(qkv), 3, spec.heads, -1).permute(1, 2, 0, 3)
    return functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("spec", [EncoderAttention(2, 32), EncoderAttention(1, 26 + 64)], ids=str)
def test_attention_sees_a_whole_sequence_and_no_other(any_backend, generator, spec):
    qkv = served(any_backend, torch.randn(sum(LENGTHS), 3 * spec.width, generator=generator))
    parts = qkv.split(LENGTHS)
    found = run(any_backend, spec, parts)
    assert_close(
        found, torch.cat([attention(spec, part) for part in parts]), tolerance(any_backend)
    )

    poisoned = torch.full_like(parts[0], torch.nan)
    again = run(any_backend, spec, [parts[3], poisoned, parts[0]]).split([131, 5, 5])
    assert_same_bits(again[0], found.split(LENGTHS)[3])
    assert_same_bits(again[2], found[:5])
    assert again[1].isnan().all()


@pytest.mark.parametrize("value", [0.0, 3.0, -3.0])
def test_equal_extreme_inputs_overflow_no_integer_sum(backend, value):
    qkv = served(backend, torch.full((130, 3 * 64), value))
    found = run(backend, EncoderAttention(1, 64), [qkv])
    torch.testing.assert_close(found.float(), torch.full((130, 64), value), rtol=1e-3, atol=0)


def test_mean_pooling_averages_each_sequence(any_backend, generator):
    parts = torch.randn(sum(LENGTHS), 150, generator=generator).split(LENGTHS)
    found = run(any_backend, MeanPool(150), parts)
    assert_close(found, torch.stack([part.double().mean(0) for part in parts]), 2e-6)
    assert_same_bits(run(any_backend, MeanPool(150), parts[3:4]), found[3:4])


@pytest.mark.parametrize("width", [5, 384])
def test_layer_norm_matches_torch_and_hides_no_overflow(any_backend, generator, width):
    weight, bias = torch.randn(2, width, generator=generator)
    x = 3 + torch.randn(6, width, generator=generator)
    x[4, 0], x[5, 1] = 1e30, torch.inf
    found = any_backend.make(LayerNorm(weight, bias, 1e-12))(x.to(any_backend.device))
    expected = functional.layer_norm(x[:4].double(), [width], weight.double(), bias.double(), 1e-12)
    assert_close(found[:4], expected, 1e-5)
    assert found[4:].isnan().all()


def test_gelu_is_the_exact_one(any_backend):
    values = torch.cat([torch.linspace(-9, 9, 297), torch.tensor([-1e4, 1e4, torch.nan])])
    spec = Projection(Weight.dense(torch.zeros(300, 32)), values, full_precision=True, gelu=True)
    found = any_backend.make(spec)(torch.ones(1, 32, device=any_backend.device))[0].cpu()
    expected = functional.gelu(values.double()).float()
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=3e-7, equal_nan=True)
