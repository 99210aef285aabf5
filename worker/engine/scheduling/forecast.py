"""How many more blocks sequences will need, if each reaches its expected length.

A decoding sequence takes a block every 32 steps, and frees its own at its end. So the peak is far
below the sum of what each will need, unless they all end together.
"""

import numpy as np

from batchmill.kernels.interface import BLOCK_TOKENS, WINDOW_TILE
from batchmill.worker.engine.kv_cache.sizes import blocks_for
from batchmill.worker.engine.sequence_table import Indices, SequenceTable

# A sequence that has filled its window frees blocks a tile at a time, and takes that many again.
_TILE_BLOCKS = WINDOW_TILE // BLOCK_TOKENS


def peak_growth(table: SequenceTable, indices: Indices, steps: int, window_span: int = 0) -> int:
    """The most blocks beyond today's that they hold at once, within so many steps.

    With `window_span`, these are window blocks, of which a sequence holds no more than that.
    """
    lengths = table.length[indices]
    position = lengths + table.has_placeholder[indices] - 1  # that this step computes
    last_position = np.maximum(table.expected_length[indices] - 2, position)
    held = (np.maximum(lengths, table.room[indices]) - 1) // BLOCK_TOKENS + 1
    growth = np.maximum(last_position // BLOCK_TOKENS + 1 - held, 0)
    freed = held - table.shared_blocks[indices] + growth
    if window_span:
        growth = np.minimum(growth, np.maximum(window_span - held, _TILE_BLOCKS // 2))
        freed = np.minimum(freed, window_span)

    size = blocks_for(steps) * BLOCK_TOKENS

    def at_each_step(when: Indices, weights: Indices | None = None) -> Indices:
        return np.bincount(np.minimum(when, size), weights, size)[:size]

    first = held * BLOCK_TOKENS - position
    growing = at_each_step(first) - at_each_step(first + growth * BLOCK_TOKENS)
    taken = growing.reshape(-1, BLOCK_TOKENS).cumsum(0).ravel()
    # With overlap, the step after a sequence's last is planned before its blocks are free.
    change = taken - at_each_step(last_position - position + 2, freed)
    # The errors of the guesses are independent, and each is about as large as the guess.
    is_guess = table.expected_length[indices] < table.max_length[indices]
    margin = np.linalg.norm(np.minimum(growth[is_guess], blocks_for(steps)))
    return int(change[:steps].cumsum().max(initial=0) + margin)
