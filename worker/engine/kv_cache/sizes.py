"""How many blocks and slots the cache has, of each kind."""

from typing import NamedTuple

from batchmill.kernels.interface import BLOCK_TOKENS, WINDOW_TILE

# A running sequence reads one slot and writes another. The rest hold snapshots.
SLOTS_A_SEQUENCE = 2.5


class CacheSizes(NamedTuple):
    blocks: int  # the prefix tree is made of these, even if no layer keeps anything in them
    window_blocks: int = 0
    slots: int = 0
    window: int = 0  # the widest


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def window_span(window: int) -> int:
    """The most blocks that a sequence needs in order to compute one token."""
    return blocks_for(window + WINDOW_TILE - 1)
