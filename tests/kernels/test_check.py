"""The start-up check reaches the branches that depend on a model's values or its window."""

from dataclasses import replace

import pytest
import torch

from batchmill.kernels.check import CheckedBackend
from batchmill.kernels.interface import Projection
from batchmill.kernels.quantize import quantize
from batchmill.kernels.reference import ReferenceBackend
from testkit.kernels import CPU, attention_spec
from testkit.sabotage import Overridden


def checked(**factories):
    backend = ReferenceBackend(CPU, torch.float32)
    backend.isa = "avx2"
    return CheckedBackend(Overridden(backend, factories))


@pytest.mark.parametrize("faulty", ["small", "large", "neither"])
def test_int8_is_checked_with_small_codes_and_with_large(generator, faulty):
    def spoil(weight):
        size = "large" if weight.codes.max() > 128 + 50 else "small"
        return replace(weight, scales=weight.scales * (size != faulty))

    backend = checked(
        linear=lambda sound, projection: sound.linear(Projection(spoil(projection.weight))),
        grouped_linear=lambda sound, experts, gated: sound.grouped_linear(
            list(map(spoil, experts)), gated
        ),
    )
    weight = quantize(torch.randn(8, 64, generator=generator), "int8")
    backend.linear(Projection(weight))
    backend.grouped_linear([weight, weight], False)
    assert len(backend.fallbacks) == (0 if faulty == "neither" else 2)


@pytest.mark.parametrize("seen", [None, 100], ids=["ignored", "cut-short"])
def test_a_window_is_checked_both_short_and_long(seen):
    def attention(sound, spec):
        return sound.attention(replace(spec, window=seen and min(spec.window, seen)))

    backend = checked(attention=attention)
    backend.attention(attention_spec(2, 1, 16, window=4096))
    assert len(backend.fallbacks) == 1
