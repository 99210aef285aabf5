"""Rows that share a prefix are found, so that it is read once for them all."""

from unittest.mock import patch

import pytest
import torch

from batchmill.kernels.gpu import attention
from batchmill.kernels.gpu.shared_prefix import plan
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.ops.attention import AttentionMetadata
from batchmill.kernels.select import choose_device, make_backend
from testkit.kernels import Layer, assert_same_bits, attention_spec, random_qkv


def find_groups(sequences):
    """Each sequence is a string with a letter for each full block, and has one row after them."""
    device, rows, width = choose_device("auto"), len(sequences), max(map(len, sequences)) + 1
    columns = (
        [len(blocks) * BLOCK_TOKENS for blocks in sequences],
        list(range(rows)),
        list(range(rows + 1)),
        [list(map(ord, blocks.ljust(width, chr(row)))) for row, blocks in enumerate(sequences)],
    )
    batch = AttentionMetadata(*(torch.tensor(c, dtype=torch.int32, device=device) for c in columns))
    tasks = plan(batch, tile_rows=6, keys=64).shared_tasks.tolist()
    return {(first, end): shared for first, end, *_, shared in tasks if end}


@pytest.mark.parametrize(
    "sequences, groups",
    [
        pytest.param(["ab", "cd", "ef"], {}, id="nothing shared"),
        pytest.param(["abcd", "abce", "abf"], {(0, 3): 64}, id="whole tiles only"),
        pytest.param(
            ["xy", "ab", "ab", "cdef", "cdef"], {(3, 5): 128, (1, 3): 64}, id="two groups"
        ),
        pytest.param(["ab"] * 8, {(0, 6): 64, (6, 8): 64}, id="a group for each row tile"),
        pytest.param([2 * c for c in "aabbcc"], {(0, 2): 64, (2, 4): 64, (4, 6): 64}, id="pairs"),
        pytest.param(["a" * 140 + end for end in "bc"], {(0, 2): 4480}, id="a long prefix"),
        pytest.param(
            ["ab" + 6 * topic for topic in "cccddd"],
            {(0, 3): 256, (3, 6): 256},
            id="long prefixes before a short one",
        ),
    ],
)
def test_groups_and_their_prefixes(sequences, groups):
    assert find_groups(sequences) == groups


def test_the_layers_of_a_step_share_one_plan(generator):
    spec = attention_spec(4, 1, 32)
    backend = make_backend("triton", choose_device("auto"), torch.float16)
    layer, kernel = Layer(backend, spec), Layer(backend, spec).kernel
    first = layer.kernel
    layer.kernel = lambda *step: torch.cat([first(*step), kernel(*step)], dim=1)
    with patch.object(attention, "plan", wraps=plan) as planning:
        for steps, length in enumerate((2, 3), 1):
            assert_same_bits(*layer.whole(random_qkv(spec, length, generator)).chunk(2, dim=1))
            assert planning.call_count == steps
