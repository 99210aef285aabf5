"""Every back end's sampler agrees with the reference."""

import math

import numpy as np
import pytest
import torch

from batchmill.kernels.interface import NO_TOKEN
from batchmill.kernels.ops.sampler import LARGEST, NO_MASK, LogitEdits, SamplerSpec, SamplingTensors
from testkit.kernels import assert_same_bits

sizes = pytest.mark.parametrize("tokens, width", [(7, 7), (500, 512), (4100, 4133)])
OFF = {"temperature": 1, "min_p": 0, "top_k": 0, "top_p": 1, "max_surprise": math.inf}
FILTERS = [
    {},
    {"temperature": 0.3},
    {"temperature": 1e-30},
    {"temperature": 100, "top_k": 3},
    {"min_p": 0.1},
    {"min_p": 1},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 1 << 30},
    {"top_p": 0.8},
    {"top_p": 1e-9},
    {"max_surprise": 6.5},
    {"max_surprise": -2},
    {"temperature": 1.7, "min_p": 0.01, "top_k": 50, "top_p": 0.9, "max_surprise": 5},
]


def make_params(filters, uniform, device):
    columns = {name: [row.get(name, off) for row in filters] for name, off in OFF.items()}
    return SamplingTensors(
        **{
            name: torch.as_tensor(column).to(
                device, torch.int32 if name == "top_k" else torch.float32
            )
            for name, column in (columns | {"uniform": uniform}).items()
        }
    )


def random_logits(rows, tokens, width, generator):
    """Every other row has ties. The logits beyond the real tokens are the highest."""
    logits = 3 * torch.randn(rows, width, generator=generator)
    logits[::2] = logits[::2].round()
    logits[:, tokens:] = 15
    return logits


def make_edits(entries, masks, rows, device):
    """`entries` are (id, amount), `masks` are bools, and `rows` follow `LogitEdits`."""
    ids, amounts = zip(*entries, strict=True)
    bits = np.packbits(masks.numpy(), axis=1, bitorder="little").view(np.int32)
    fields = zip(LogitEdits._fields, [ids, amounts, bits, *zip(*rows, strict=True)], strict=True)
    types = {"amounts": torch.float32, "divisor": torch.float32}
    return LogitEdits(
        *(torch.tensor(v, dtype=types.get(name, torch.int32), device=device) for name, v in fields)
    )


def test_edits_apply_in_order(any_backend):
    entries = [(0, -3.0), (3, 9.0), (0, 0.5), (1, 1.0), (2, 0.0)]
    masks = torch.zeros(2, 32, dtype=torch.bool)
    masks[0, 1], masks[1, [0, 3]] = True, True
    rows = [
        (0, 0, 0, 0, NO_MASK, 1),
        (0, 2, 3, 2, NO_MASK, NO_MASK),
        (4, 0, 1, LARGEST, NO_MASK, NO_MASK),
        (0, 0, 0, 0, 0, 1),  # an aside passes only if it is the best,
        (1, 1, 0, 0, 0, 1),  # as a bias may make it
    ]
    logits = torch.tensor([[1.0, 6, -4, 2]] * len(rows), device=any_backend.device)
    edits = make_edits(entries, masks, rows, any_backend.device)
    any_backend.make(SamplerSpec(4, 4)).edit(logits, edits)
    no = -math.inf
    expected = [[1, 6, -4, 2], [-4.5, 2, -8, 11], [1, 6, -LARGEST, 2], [no, 6, no, no]]
    assert logits.tolist() == [*expected, [no, 6, no, 11]]


@sizes
def test_edits_have_the_references_bits(backend, reference, generator, tokens, width):
    ids = torch.cat([torch.randperm(width, generator=generator) for _ in range(2)]).tolist()
    entries = list(zip(ids, torch.randn(2 * width, generator=generator).tolist(), strict=True))
    masks = torch.rand(3, width // 32 * 32 + 64, generator=generator) < 0.5
    masks[1, :64], masks[1, 64:128], masks[2] = True, False, True
    rows = [(0, width, width, 1.3, 0, 2), (width, 0, 3, 0.7, 1, NO_MASK), (2, 4, 0, 1, 1, 2)] * 2
    rows.append((width - 2, 2, width - 1, 1.1, NO_MASK, NO_MASK))
    expected = random_logits(len(rows), width, width, generator)
    found = torch.cat([expected[:1], expected]).to(backend.device)[1:]  # perhaps unaligned
    spec = SamplerSpec(tokens, width)
    backend.make(spec).edit(found, make_edits(entries, masks, rows, backend.device))
    reference.make(spec).edit(expected, make_edits(entries, masks, rows, "cpu"))
    assert_same_bits(found, expected)


@sizes
def test_best_takes_the_lowest_of_the_likeliest_ids(backend, reference, generator, tokens, width):
    logits = random_logits(9, tokens, width, generator)
    logits[0], logits[1, tokens - 1], logits[2] = 0, 3e38, -3e38
    logits[0, 0] = -0.0
    logits[3, 0], logits[4, -1], logits[5, 3] = torch.nan, torch.inf, -torch.inf
    found = backend.make(SamplerSpec(tokens, width)).best(logits.to(backend.device))
    assert_same_bits(found, reference.make(SamplerSpec(tokens, width)).best(logits))
    assert found[3:6].tolist() == [NO_TOKEN] * 3


@sizes
def test_each_filter_draws_as_the_reference_does(backend, reference, generator, tokens, width):
    filters = [row for row in FILTERS for _ in range(2)]
    logits = random_logits(len(filters), tokens, width, generator)
    logits[:, 1:tokens:3] = -torch.inf
    uniform = torch.rand(len(filters), generator=generator)
    params = make_params(filters, uniform, backend.device)
    found, surprises = backend.make(SamplerSpec(tokens, width)).draw(
        logits.to(backend.device), params
    )
    expected = reference.make(SamplerSpec(tokens, width)).draw(
        logits, make_params(filters, uniform, "cpu")
    )
    assert_same_bits(found, expected[0])
    torch.testing.assert_close(surprises.cpu(), expected[1], rtol=1e-5, atol=1e-5)


def awkward_logits(width, generator):
    """Rows that defeat a first histogram, or that overflow a short list."""
    noise, place = torch.randn(width, generator=generator), torch.arange(width)
    return torch.stack(
        [
            torch.zeros(width),
            (place > 0).float() * -0.5,  # one token, and then a tie
            noise / 10,
            1 + (place % 7) * 2.0**-20,  # almost ties
            (noise / 10).index_fill(0, place[:1], -100),  # nearly all in the highest bin
            (noise / 10).index_fill(0, place[:1], 5),  # nearly all in the lowest
            noise + 6 * (place % 1024 == 5),  # the likeliest share a lane
            (noise * 2).round().where(place % 3 == 0, -torch.inf),
            noise.index_fill(0, place[:9], -3e38),
        ]
    )


def test_flat_rows_and_ties_keep_the_references_tokens(backend, reference, generator):
    """The surprise shows the kept tokens' total, so also whether one of them is missing."""
    spec, rows = SamplerSpec(4133, 4133), awkward_logits(4133, generator)
    kinds = [{"top_k": 3}, {"top_k": 3000}, {"top_p": 0.6}, {"top_k": 2900, "top_p": 0.7}]
    filters, logits = [kind for kind in kinds for _ in rows], rows.repeat(len(kinds), 1)
    uniform = [0.0] * len(filters)  # among thousands of ties, rounding could move another draw
    params = make_params(filters, uniform, backend.device)
    found, surprises = backend.make(spec).draw(logits.to(backend.device), params)
    expected = reference.make(spec).draw(logits, make_params(filters, uniform, "cpu"))
    assert_same_bits(found, expected[0])
    torch.testing.assert_close(surprises.cpu(), expected[1], rtol=0, atol=2e-5)


def test_a_draw_reaches_every_part_of_a_long_row(any_backend):
    kept = [7, 4095, 4096, 12500]
    logits = torch.full((4, 16500), -torch.inf, device=any_backend.device)
    logits[:, kept] = 0
    params = make_params([{}] * 4, [0, 0.25, 0.5, 1 - 2**-24], any_backend.device)
    assert any_backend.make(SamplerSpec(16500, 16500)).draw(logits, params)[0].tolist() == kept


def test_the_ends_of_the_range_never_draw_a_banned_token(any_backend):
    logits = torch.full((2, 300), -torch.inf, device=any_backend.device)
    logits[:, 100:203] = 0.1
    params = make_params([{}, {}], [0, 1 - 2**-24], any_backend.device)
    assert any_backend.make(SamplerSpec(290, 300)).draw(logits, params)[0].tolist() == [100, 202]


def test_a_row_with_nothing_to_draw_gives_no_token(any_backend):
    logits = torch.zeros(5, 40, device=any_backend.device)
    logits[0, 3], logits[1, 29], logits[2, :30], logits[3] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    logits[4, 30:] = torch.nan  # not real tokens
    params = make_params([{"top_k": 5, "top_p": 0.5}] * 5, [0.52] * 5, any_backend.device)
    assert any_backend.make(SamplerSpec(30, 40)).draw(logits, params)[0].tolist() == [
        NO_TOKEN
    ] * 4 + [15]


@sizes
@pytest.mark.parametrize("top", [0, 5])
def test_scores_match_the_reference(backend, reference, generator, tokens, width, top):
    logits = random_logits(6, tokens, width, generator)
    logits[1] *= 1e4
    logits[2] += 1e4
    targets = torch.tensor([0, 1, 2, 3, tokens - 1, width - 1], dtype=torch.int32)
    found = backend.make(SamplerSpec(tokens, width)).score(
        logits.to(backend.device), targets.to(backend.device), top
    )
    expected = reference.make(SamplerSpec(tokens, width)).score(logits, targets, top)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=2e-6, check_device=False)


def test_a_bad_row_scores_nan_and_lists_real_tokens(any_backend):
    logits = torch.zeros(4, 40, device=any_backend.device)
    logits[0], logits[1, 39], logits[2, 7] = torch.nan, torch.inf, -torch.inf
    targets = torch.zeros(4, dtype=torch.int32, device=any_backend.device)
    scores = any_backend.make(SamplerSpec(30, 40)).score(logits, targets, 3)
    assert scores.logprobs.isnan().tolist() == [True, True, True, False]
    assert ((scores.top_ids >= 0) & (scores.top_ids < 30)).all()


def test_a_row_has_the_same_bits_in_any_batch(any_backend, generator):
    device, sampler = any_backend.device, any_backend.make(SamplerSpec(500, 512))
    logits = random_logits(len(FILTERS), 500, 512, generator).to(device)
    params = make_params(FILTERS, torch.rand(len(FILTERS), generator=generator), device)
    targets = torch.arange(len(FILTERS), dtype=torch.int32, device=device)

    def run(rows):
        drawn = sampler.draw(logits[rows], SamplingTensors(*(column[rows] for column in params)))
        return *drawn, *sampler.score(logits[rows], targets[rows], 2)

    together = run(slice(None))
    for rows in ([1], [13, 4]):
        for found, expected in zip(run(rows), together, strict=True):
            assert_same_bits(found, expected[rows])
