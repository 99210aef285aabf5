"""Every back end's paged attention agrees with the reference, and repeats its own bits."""

from dataclasses import replace

import pytest
import torch

from batchmill.kernels.check.comparison import distance
from batchmill.kernels.interface import BLOCK_TOKENS, WINDOW_TILE
from batchmill.kernels.ops.rows import Norm
from testkit.kernels import (
    Layer,
    assert_close,
    assert_same_bits,
    attention_spec,
    random_qkv,
    tolerance,
)

SPECS = {
    "grouped": attention_spec(8, 2, 128),
    "seven-readers": attention_spec(7, 1, 64, normed=True),
    "ungrouped": attention_spec(2, 2, 80),
    "narrow-window": attention_spec(3, 1, 16, window=5),
    "wide-heads": attention_spec(2, 1, 256, window=40),
    "widest-heads": attention_spec(2, 1, 512, pairs=64, value_norm=Norm(torch.ones(512), 1e-5)),
    "partial-rope": attention_spec(2, 1, 48, normed=True, pairs=6, rotary_dim=12),
    "sinks-no-rope": attention_spec(4, 2, 16, rotary=None, sinks=torch.tensor([-9.0, 0, 2, 6])),
}
SPECS |= {
    f"{name}-int8": replace(SPECS[name], int8_cache=True)
    for name in ("grouped", "ungrouped", "widest-heads", "partial-rope", "sinks-no-rope")
}
SPECS["unrotated-int8"] = attention_spec(3, 1, 24, window=5, int8_cache=True)
SMALL = attention_spec(4, 1, 32)
caches = pytest.mark.parametrize(
    "small", [SMALL, replace(SMALL, int8_cache=True)], ids=["floats", "int8"]
)
windows = pytest.mark.parametrize(
    "window, int8", [(None, False), (70, False), (100, True)], ids=["full", "window", "int8"]
)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_prefill_mixed_with_decode_matches_the_reference(backend, reference, generator, spec):
    tokens = [random_qkv(spec, length, generator) for length in (66, 33, 2)]

    def run(layer):
        long, middle, short = map(layer.admit, tokens)
        first = layer.step([(middle, 32), (long, 30), (short, 1)])
        return torch.cat([*first, *layer.step([(short, 1), (long, 36), (middle, 1)])])

    expected = run(Layer(reference, replace(spec, int8_cache=False)))
    assert_close(run(Layer(backend, spec)), expected, tolerance(backend, spec.int8_cache))


def test_an_int8_cache_takes_about_a_byte_for_each_number(any_backend):
    layer = Layer(any_backend, SPECS["grouped-int8"], blocks=1)
    assert layer.cache.nbytes <= 1.05 * BLOCK_TOKENS * 2 * 2 * 128


def test_an_outlier_in_the_keys_does_not_drown_the_rest_in_int8(any_backend, reference, generator):
    spec = attention_spec(1, 1, 128, rotary=None)
    qkv = random_qkv(spec, 40, generator)
    qkv[:, 5], qkv[:, 128 + 5] = 0, 60  # no query looks at it
    found = Layer(any_backend, replace(spec, int8_cache=True)).whole(qkv)
    assert distance(found.cpu(), Layer(reference, spec).whole(qkv)) < tolerance(any_backend, True)


def test_heads_of_zeros_survive_rounding_to_int8(any_backend, reference, generator):
    qkv = random_qkv(SMALL, 9, generator)
    qkv[2, :128], qkv[3, 128:160], qkv[4, 160:] = 0, 0, 0
    found = Layer(any_backend, replace(SMALL, int8_cache=True)).whole(qkv)
    assert_close(found, Layer(reference, SMALL).whole(qkv), tolerance(any_backend, True))


def test_inputs_may_be_float32_in_any_run(backend, reference, generator):
    qkv = random_qkv(SMALL, 35, generator)
    found = Layer(backend, SMALL, dtype=torch.float32).whole(qkv)
    assert_close(found, Layer(reference, SMALL).whole(qkv), tolerance(backend))


@caches
def test_scores_beyond_the_range_of_float16_pick_one_value(backend, generator, small):
    qkv = random_qkv(small, 70, generator)
    qkv[:, :160] = 300 * qkv[:, :32].sign().repeat(1, 5)  # each query is its own token's key
    found = Layer(backend, small).whole(qkv)
    assert_close(found, qkv[:, 160:].repeat(1, 4), tolerance(backend, small.int8_cache))


@windows
def test_chunks_and_neighbours_do_not_change_the_bits(any_backend, generator, window, int8):
    spec = attention_spec(6, 2, 32, window, normed=True, int8_cache=int8)
    qkv = random_qkv(spec, 140, generator)
    layer = Layer(any_backend, spec)
    sequence, other = layer.admit(qkv), layer.admit(random_qkv(spec, 15, generator))
    parts = [layer.step([(other, 3), (sequence, count)])[1] for count in (63, 1, 1, 74, 1)]
    assert_same_bits(torch.cat(parts), layer.whole(qkv))


@windows
def test_a_shared_prefix_does_not_change_the_bits(any_backend, generator, window, int8):
    sinks = torch.arange(4.0) if window else None
    spec = attention_spec(4, 1, 32, window, sinks=sinks, int8_cache=int8)
    layer = Layer(any_backend, spec)
    parent = layer.admit(random_qkv(spec, 170, generator))
    family = [parent]
    for blocks, own in [(5, 3), (5, 9), (4, 4), (2, 5), (0, 6), (3, 40)]:
        qkv = torch.cat([parent.qkv[: blocks * BLOCK_TOKENS], random_qkv(spec, own, generator)])
        family.append(layer.admit(qkv, parent, blocks))

    # The prefix is written in the same step that first reads it.
    prefill = layer.step([(member, len(member.qkv) - member.done - 1) for member in family])
    decode = layer.step([(member, 1) for member in family])
    for member, *parts in zip(family, prefill, decode, strict=True):
        found = torch.cat(parts)
        assert_same_bits(found, layer.whole(member.qkv)[-len(found) :])


@caches
def test_the_blocks_behind_a_window_may_be_freed(any_backend, generator, small):
    spec = replace(small, heads=2, window=10)
    qkv, layer = random_qkv(spec, WINDOW_TILE + 12, generator), Layer(any_backend, spec)
    sequence = layer.admit(qkv)
    layer.step([(sequence, WINDOW_TILE + 9)])
    sequence.blocks[:4] = [layer.free.pop()] * 4  # of NaN
    assert_same_bits(layer.step([(sequence, 3)])[0], layer.whole(qkv)[-3:])


@caches
def test_a_layer_may_read_the_keys_and_values_of_another(any_backend, generator, small):
    qkv = random_qkv(small, 35, generator)
    writer, reader = Layer(any_backend, small), Layer(any_backend, replace(small, reads_only=True))
    expected = writer.whole(qkv)
    reader.cache = writer.cache.clone()
    sequence = reader.admit(qkv[:, :128].contiguous())
    assert_same_bits(torch.cat([reader.step([(sequence, n)])[0] for n in (34, 1)]), expected)
    assert_same_bits(reader.cache, writer.cache)


@caches
def test_padding_gives_zeros_and_writes_nothing(any_backend, generator, small):
    tokens = [random_qkv(small, length, generator) for length in (3, 34)]
    plain, padded = Layer(any_backend, small), Layer(any_backend, small)
    expected = plain.step([(plain.admit(qkv), len(qkv)) for qkv in tokens])
    *found, padding = padded.step([(padded.admit(qkv), len(qkv)) for qkv in tokens], padding=30)
    assert_same_bits(torch.cat(found), torch.cat(expected))
    assert not padding.any()
    assert_same_bits(padded.cache, plain.cache)


@pytest.mark.parametrize("column", [130, 170], ids=["key", "value"])
@caches
def test_a_bad_token_reaches_only_the_rows_that_see_it(any_backend, generator, small, column):
    qkv, other = random_qkv(small, 40, generator), random_qkv(small, 6, generator)
    layer = Layer(any_backend, small)
    clean, clean_other = layer.whole(qkv), layer.whole(other)
    qkv[35, column] = torch.nan
    found, found_other = layer.step([(layer.admit(qkv), 40), (layer.admit(other), 6)])
    assert_same_bits(found[:35], clean[:35])
    assert found[35:].isnan().any(1).all()
    assert_same_bits(found_other, clean_other)


@caches
def test_a_bad_query_spoils_its_own_head_alone(any_backend, generator, small):
    qkv = random_qkv(small, 6, generator)
    qkv[3, 40] = torch.nan
    bad = Layer(any_backend, small).whole(qkv).view(6, 4, 32).isnan().any(2)
    assert bad.nonzero().tolist() == [[3, 1]]
