"""The gated activations that kernels compute. No torch, so that a model's config can name them."""

import math
from typing import NamedTuple


class Activation(NamedTuple):
    """g * sigmoid(g * (slope + cubic * g²)) * (u + offset), for a gate g and an up value u.

    One formula covers them all, so that none needs a kernel of its own.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # first g is clamped to at most this, and u to within ± this
    offset: float = 0.0
    times_gate: bool = True  # false leaves out the first factor


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
SIGMOID = Activation(times_gate=False)
