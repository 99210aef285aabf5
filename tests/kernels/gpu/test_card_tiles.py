"""What only a GPU would run, in the interpreter: the cards' own tiles, and bfloat16."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from batchmill.kernels import gpu
from batchmill.kernels.gpu import tiles
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.samples import random_weight
from testkit.kernels import (
    CPU,
    FORMATS,
    Layer,
    assert_close,
    attention_spec,
    integer,
    random_qkv,
    tolerance,
)
from testkit.tiles import tile_name, tiles_of, with_one_tile

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these itself")

SM_80, SM_90 = tiles.card_for("sm_80"), tiles.card_for("sm_90")
SMALL, LARGE = tiles_of(SM_90.packed)[0], tiles_of(SM_90.packed)[-1]


def widen(handle):
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrow(handle):
    rounded = torch.from_numpy(handle.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


@pytest.fixture
def bfloat16_backend(monkeypatch):
    """Teaches the interpreter bfloat16, which it takes for uint16, and gives it a card's tiles."""
    cast, combine = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def cast_impl(builder, source, target):
        if target.scalar == tl.bfloat16:
            return narrow(source)
        return cast(builder, widen(source), target)

    def binary_op(builder, left, right, operation):
        result = combine(builder, widen(left), widen(right), operation)
        return narrow(result) if left.dtype == tl.bfloat16 else result

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(gpu, "_check_interpreter", lambda dtype: None)

    def make(card):
        monkeypatch.setattr(tiles, "card_for", lambda isa: card._replace(rows=64))
        return gpu.TritonBackend(CPU, torch.bfloat16)

    return make


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_format_unpacks_to_bfloat16(bfloat16_backend, reference, generator, form):
    backend = bfloat16_backend(with_one_tile(SM_90._replace(fp8={}), LARGE))
    projection = Projection(random_weight(form, 72, 200, generator), gated=True)
    x = torch.randn(130, 200, generator=generator)
    found = backend.make(projection)(x)
    assert found.dtype == torch.bfloat16
    assert_close(found, reference.make(projection)(x), tolerance(backend))


def test_row_tiles_are_covered_band_by_band(bfloat16_backend, reference, generator):
    backend = bfloat16_backend(with_one_tile(SM_80, SMALL))
    projection = Projection(random_weight(integer(4, 32), 70, 64, generator))
    x = torch.randn(9 * 32 - 5, 64, generator=generator)
    residual = torch.zeros(len(x), 70)
    backend.make(projection).add_to(residual, x)
    assert_close(residual, reference.make(projection)(x), tolerance(backend))


@pytest.mark.parametrize("fill", [0.4, 1.2])  # the larger tiles are stored in halves
@pytest.mark.parametrize("tile", tiles_of(SM_90.packed), ids=tile_name)
def test_each_tile_adds_to_its_own_rows_alone(bfloat16_backend, reference, generator, tile, fill):
    backend, rows = bfloat16_backend(with_one_tile(SM_90, tile)), int(fill * tile.rows)
    projection = Projection(random_weight(integer(8), 80, 64, generator))
    x, before = (torch.randn(rows + 9, width, generator=generator) for width in (64, 80))
    residual = before.clone()
    backend.make(projection).add_to(residual[:rows], x[:rows], 0.22)
    expected = reference.make(projection)(x[:rows])
    assert_close((residual - before)[:rows] / 0.22, expected, tolerance(backend))
    assert residual[rows:].equal(before[rows:])


def test_a_gated_product_may_be_left_unrounded(bfloat16_backend, reference, generator):
    weight = random_weight(integer(8), 64, 64, generator)
    projection = Projection(weight, gated=True, float32_output=True)
    x = torch.randn(5, 64, generator=generator)
    found = bfloat16_backend(SM_80).make(projection)(x)
    assert_close(found, reference.make(projection)(x), 1e-5)


@pytest.mark.parametrize("group_size", [1, 8, 20, 56])
def test_padded_groups_keep_each_experts_order(bfloat16_backend, reference, generator, group_size):
    backend = bfloat16_backend(SM_80)
    form = integer(3, group_size, asymmetric=True, reordered=True)
    weights = [random_weight(form, 32, 72, generator) for _ in range(2)]
    x, experts = torch.randn(3, 72, generator=generator), torch.tensor([[1], [0], [1]]).int()
    found = backend.make(GroupedProjection(weights, False, 1))(x, experts)
    assert_close(
        found, reference.make(GroupedProjection(weights, False, 1))(x, experts), tolerance(backend)
    )


@pytest.mark.parametrize("card", [SM_80, SM_90], ids=["sm_80", "sm_90"])
def test_attention_in_bfloat16(bfloat16_backend, reference, generator, card):
    spec = attention_spec(7, 1, 32)
    prefix, *endings = (random_qkv(spec, length, generator) for length in (64, 2, 3))

    def run(layer):
        parent = layer.admit(prefix)
        children = [layer.admit(torch.cat([prefix, own]), parent, 2) for own in endings]
        return torch.cat(layer.step([(s, len(s.qkv) - s.done) for s in [parent, *children]]))

    backend = bfloat16_backend(card)
    assert_close(run(Layer(backend, spec)), run(Layer(reference, spec)), tolerance(backend))


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="use float16 or float32"):
        gpu.TritonBackend(CPU, torch.bfloat16)
