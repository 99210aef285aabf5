"""QuIP#'s E8P12 codebook: each 16-bit index selects 8 values."""

from functools import cache
from itertools import product

import torch
from torch import Tensor

# The 29 patterns of squared norm 48 that fill the table to 256 rows; a set bit is a 3.
_OUTER_SHELL = bytes.fromhex("8F4F2F1FECEAE6E9E5E3DCDAD6D9D5D3BCBAB6B9B5737C7A76797537CE")
SIGN_BIT_OF_COORDINATE = (7, 5, 6, 4, 3, 1, 2, 0)


@cache
def magnitudes() -> Tensor:
    """int8 [256, 8]: twice the absolute values that an index's high byte selects."""
    inner = [row for row in product((1, 3, 5), repeat=8) if sum(x * x for x in row) <= 40]
    outer = [tuple(1 + 2 * (byte >> (7 - j) & 1) for j in range(8)) for byte in _OUTER_SHELL]
    return torch.tensor(inner + outer, dtype=torch.int8)


@cache
def quarters() -> Tensor:
    """int8 [65536, 8]: four times the values of each index. All are odd, from -11 to 11."""
    index = torch.arange(65536)
    magnitude = magnitudes()[index >> 8].long()
    negative = index[:, None] >> torch.tensor(SIGN_BIT_OF_COORDINATE) & 1
    parity = negative.sum(1) % 2
    negative[:, 7] ^= parity ^ (magnitude.sum(1) // 2 % 2)
    return (2 * magnitude * (1 - 2 * negative) + (1 - 2 * parity)[:, None]).to(torch.int8)


def decode(codes: Tensor) -> Tensor:
    """uint8 [N, K / 4], as little-endian indices -> int8 [N, K]: four times their values."""
    index = codes[:, 0::2].long() | codes[:, 1::2].long() << 8
    return quarters().to(codes.device)[index].flatten(1)
