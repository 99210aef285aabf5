"""Every back end's convolution and recurrence agree with the reference, and repeat their bits."""

import pytest
import torch

from batchmill.kernels.ops.recurrent import Convolution, Recurrence, RecurrentMetadata
from testkit.kernels import assert_close, assert_same_bits


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def recurrence(key_heads, heads, key_dim, value_dim, is_mamba=False, bias=0.0, **more):
    by_head = normal(3, heads)
    skip = by_head[2] if is_mamba else None
    sizes = key_heads, heads, key_dim, value_dim
    return Recurrence(*sizes, (by_head[0] - 1).exp(), by_head[1] + bias, skip, **more)


SPECS = {
    "convolution": Convolution(normal(4, 75), normal(75), silu=True),
    "short-convolution": Convolution(normal(3, 1100), normal(1100), silu=False),
    "delta-rule": recurrence(1, 2, 128, 72),
    "odd-delta-rule": recurrence(3, 3, 10, 7),
    "mamba2-small-steps": recurrence(2, 4, 16, 40, is_mamba=True, bias=-7.0),
    "mamba2-limited": recurrence(1, 3, 24, 8, is_mamba=True, step_limits=(0.4, 1.0)),
}
specs = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


class Layer:
    """A kernel whose slots start as NaN."""

    def __init__(self, backend, spec):
        self.device, self.kernel = backend.device, backend.make(spec)
        self.cache = self.kernel.new_cache(6).fill_(torch.nan)

    def step(self, *chunks, padding=0):
        """Each chunk is (its rows, its first position, the slot to read, the slot to write)."""
        counts = [len(rows) for rows, *_ in chunks]
        columns = (
            [start + i for rows, start, *_ in chunks for i in range(len(rows))] + [-1] * padding,
            [index for index, count in enumerate(counts) for _ in range(count)] + [0] * padding,
            torch.tensor([0, *counts] + [0] * padding).cumsum(0).tolist(),
            [slots for _, _, *slots in chunks] + [[0, 0]] * padding,
        )
        batch = RecurrentMetadata(*(torch.tensor(c).to(self.device, torch.int32) for c in columns))
        x = torch.cat([*(c[0] for c in chunks), torch.full((padding, chunks[0][0].shape[1]), 1e30)])
        return self.kernel(x.to(self.device), batch, self.cache).cpu().split([*counts, padding])


@specs
def test_a_prompt_matches_the_reference(backend, reference, spec):
    chunk = normal(11, spec.inputs), 0, 0, 1
    assert_close(Layer(backend, spec).step(chunk)[0], Layer(reference, spec).step(chunk)[0], 2e-5)


@specs
def test_cuts_forks_and_repeated_steps_do_not_change_the_bits(any_backend, spec):
    x, layer = normal(8, spec.inputs), Layer(any_backend, spec)
    whole, _ = layer.step((x, 0, 0, 1))
    first, _ = layer.step((x[:2], 0, 1, 2))
    layer.step((-x[2:3], 2, 2, 3))  # a step that is abandoned
    bad = torch.full_like(x[:1], torch.nan)
    _, second, padding = layer.step((bad, 2, 2, 4), (x[2:3], 2, 2, 3), padding=2)
    rest, _ = layer.step((x[3:], 3, 3, 4))
    assert_same_bits(torch.cat([first, second, rest]), whole)
    assert not padding.any() and layer.cache[[0, 5]].isnan().all()


def test_a_key_whose_squares_overflow_is_not_scaled_to_zeros(any_backend):
    spec = SPECS["odd-delta-rule"]
    x = normal(3, spec.inputs)
    x[1, 30] = 1e30
    found, _ = Layer(any_backend, spec).step((x, 0, 0, 1))
    assert found[0].isfinite().all() and found[1:, :7].isnan().all()
