"""An encoder's attention and mean pooling, over packed sequences."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import new
from batchmill.kernels.ops.encoder import EncoderAttention, PackedSequences


def attend_packed(
    native: ModuleType,
    spec: EncoderAttention,
    narrow: bool,
    qkv: Tensor,
    sequences: PackedSequences,
) -> Tensor:
    output, results = new(torch.float32, len(qkv), spec.width)
    native.attend_packed(spec.heads, narrow, qkv.numpy(), sequences.starts.numpy(), results)
    return output


def mean_pool(native: ModuleType, x: Tensor, sequences: PackedSequences) -> Tensor:
    means, results = new(torch.float32, len(sequences.starts) - 1, x.shape[1])
    native.average(x.numpy(), sequences.starts.numpy(), results)
    return means
