"""The rotation that lets one scale serve a whole row of int8 values.

A row is cut into blocks. Each is multiplied by fixed random signs, and then by a Walsh-Hadamard
matrix, which spreads any outlier evenly over the block. Without the signs, a row with a mean would
gather it in one place. The rotation is orthonormal, so rotating two rows keeps their product.
"""

from functools import cache
from hashlib import shake_128

import numpy as np
import torch
from torch import Tensor

MAX_WIDTH = 2048  # each doubling adds a stage of butterflies
MIN_WIDTH = 16


def widest(inputs: int) -> int:
    """The block width for rows of this length; 1 where no useful one divides it."""
    width = min(inputs & -inputs, MAX_WIDTH)
    return width if width >= MIN_WIDTH else 1


@cache
def factors(width: int) -> Tensor:
    """float32 [width]: the signs, over the root of the width. They precede the butterflies."""
    bits = np.frombuffer(shake_128(b"batchmill").digest(width), np.uint8) & 1
    return torch.from_numpy((1 - 2.0 * bits) / width**0.5).float()


def rotate(x: Tensor, width: int) -> Tensor:
    """Along the last axis of a float32 tensor. Each step is elementwise, and so batch-invariant."""
    if width == 1:
        return x
    return _butterflies(x.reshape(-1, width) * factors(width).to(x.device)).view(x.shape)


def unrotate(x: Tensor, width: int) -> Tensor:
    if width == 1:
        return x
    return (_butterflies(x.reshape(-1, width)) * factors(width).to(x.device)).view(x.shape)


def _butterflies(blocks: Tensor) -> Tensor:
    """Times Sylvester's matrix, whose entry (i, j) is -1 to the number of bits in i & j."""
    for _ in range(blocks.shape[1].bit_length() - 1):
        even, odd = blocks[:, 0::2], blocks[:, 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=1)
    return blocks
