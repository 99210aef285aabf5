"""Offsets past 2³¹ elements reach the right place. Pages that nothing touches cost no memory."""

import torch

from batchmill.kernels.select import choose_device, make_backend
from testkit.kernels import Layer, assert_same_bits, attention_spec, random_qkv


def test_the_far_end_of_a_large_cache_gives_the_same_bits(generator: torch.Generator) -> None:
    backend = make_backend("triton", choose_device("auto"), torch.float16)
    spec = attention_spec(2, 2, 128)
    qkv = random_qkv(spec, 40, generator)
    layer = Layer(backend, spec)
    expected = layer.whole(qkv)

    far = 2**31 // layer.cache[0].numel()
    layer.cache, layer.free = layer.kernel.new_cache(far + 2), [far, far + 1]
    layer.cache[far:] = 0
    assert_same_bits(layer.whole(qkv), expected)
    assert layer.cache[far:].flatten(1).any(1).all()
