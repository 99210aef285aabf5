"""The activations that kernels compute. No torch, so that a model's config can name them."""

from enum import StrEnum


class Activation(StrEnum):
    SILU = "silu"
