"""Asks a back end for every kind of kernel, at a small size, as if a model used them all."""

import torch

from batchmill.kernels.interface import AttentionSpec, Backend, Norm, Projection
from batchmill.kernels.samples import random_weight
from batchmill.kernels.weights import Encoding, Format

_WIDTH = 256
_HEAD_DIM = 64
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FORMATS = (
    *(Format(Encoding.FLOAT, 8 * dtype.itemsize, dtype, None, 0, False) for dtype in _FLOATS),
    Format(Encoding.INT, 8, None, None, 128, False),
    Format(Encoding.INT, 8, None, 128, None, False),
    Format(Encoding.INT, 4, None, 16, None, False, two_level=True),
    Format(Encoding.INT, 4, None, 32, None, False),
    Format(Encoding.INT, 4, None, 128, None, True),
    Format(Encoding.INT, 3, None, 128, None, False),
    Format(Encoding.INT, 2, None, 64, None, False),
    Format(Encoding.FP8, 8, None, None, 0, False),
    Format(Encoding.E8P, 2, None, None, 0, False),
)


def make_every_kernel(backend: Backend) -> None:
    generator = torch.Generator().manual_seed(0)
    weights = [random_weight(form, _WIDTH, _WIDTH, generator) for form in _FORMATS]
    norm, head_norm = (Norm(torch.ones(width), 1e-5) for width in (_WIDTH, _HEAD_DIM))
    for weight in weights:
        backend.linear(Projection(weight))
    for weight in weights[0], weights[3], *weights[5:7]:  # bfloat16, and what --quantize makes
        backend.linear(Projection(weight, torch.zeros(_WIDTH), norm, gated=True))
        backend.grouped_linear([weight, weight], gated=True, slots=2)
    backend.mixer(8, 2, renormalize=True, width=_WIDTH)
    backend.rms_norm(norm)
    backend.gated_activation(_WIDTH)
    rotary = torch.zeros(1, _HEAD_DIM, device=backend.device)
    backend.attention(AttentionSpec(4, 2, _HEAD_DIM, 1.0, rotary))
    backend.attention(AttentionSpec(4, 2, _HEAD_DIM, 1.0, rotary, 64, head_norm, head_norm))
    backend.sampler(1000, 1024)
