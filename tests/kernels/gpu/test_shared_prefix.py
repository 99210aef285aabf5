"""Rows that share a prefix are found, so that it is read once for them all."""

import pytest
import torch

from batchmill.kernels.gpu.launch import launch
from batchmill.kernels.gpu.shared_prefix import shared_prefix_kernel
from batchmill.kernels.interface import BLOCK_TOKENS
from batchmill.kernels.select import choose_device


def find_groups(sequences):
    """Each sequence is a string with a letter for each full block, and has one row after them."""
    device, rows, width = choose_device("auto"), len(sequences), max(map(len, sequences)) + 1
    columns = (
        [0] * rows,
        [0] * rows,
        [len(blocks) * BLOCK_TOKENS for blocks in sequences],
        list(range(rows)),
        [list(map(ord, blocks.ljust(width, chr(row)))) for row, blocks in enumerate(sequences)],
    )
    shared, ends, *batch = (torch.tensor(c, dtype=torch.int32, device=device) for c in columns)
    grid = (-(-rows // 6),)
    launch(
        shared_prefix_kernel, grid, shared, ends, *batch, rows, width, TILE_ROWS=6, LANES=8, KEYS=64
    )
    return {(row, end): int(shared[row]) for row, end in enumerate(ends.tolist()) if end}


@pytest.mark.parametrize(
    "sequences, groups",
    [
        pytest.param(["ab", "cd", "ef"], {}, id="nothing shared"),
        pytest.param(["abcd", "abce", "abf"], {(0, 3): 64}, id="whole tiles only"),
        pytest.param(
            ["xy", "ab", "ab", "cdef", "cdef"], {(3, 5): 128, (1, 3): 64}, id="two groups"
        ),
        pytest.param(["ab"] * 8, {(0, 6): 64, (6, 8): 64}, id="a group for each row tile"),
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
