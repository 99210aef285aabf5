"""What an encoder does across a sequence's tokens. Sequences are packed, with no padding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import KernelSpec


class PackedSequences(NamedTuple):
    """Whole sequences, one's rows after another's. None is empty."""

    starts: Tensor  # int32 [S + 1]: the first row of each, and then the number of rows
    longest: int

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "PackedSequences":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return PackedSequences(starts.to(device), max(lengths))


class SequenceKernel(Protocol):
    def __call__(self, x: Tensor, sequences: PackedSequences) -> Tensor:
        """Map each sequence's rows on their own."""


@dataclass(frozen=True)
class EncoderAttention(KernelSpec[SequenceKernel]):
    """[T, 3 * width] -> [T, width]. Each token attends to its whole sequence; nothing is cached."""

    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def label(self) -> str:
        return f"encoder_attention {self.heads}x{self.head_dim}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> SequenceKernel:
        def attend(qkv: Tensor) -> Tensor:
            queries, keys, values = qkv.view(len(qkv), 3, self.heads, -1).permute(1, 2, 0, 3)
            weights = (queries @ keys.mT * self.head_dim**-0.5).softmax(-1)
            output: Tensor = (weights @ values).transpose(0, 1).flatten(1)
            return output

        return partial(_by_sequence, attend)


@dataclass(frozen=True)
class MeanPool(KernelSpec[SequenceKernel]):
    """float32 [T, width] -> float32 [S, width]: the mean of each sequence's rows."""

    width: int

    def label(self) -> str:
        return f"mean_pool {self.width}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> SequenceKernel:
        return partial(_by_sequence, lambda rows: rows.mean(0, keepdim=True))


def _by_sequence(
    operation: Callable[[Tensor], Tensor], x: Tensor, sequences: PackedSequences
) -> Tensor:
    return torch.cat([operation(rows) for rows in _copies(x, sequences)])


def _copies(x: Tensor, sequences: PackedSequences) -> Iterator[Tensor]:
    """torch's order of summation may depend on where in memory a sequence starts."""
    for first, end in pairwise(sequences.starts.tolist()):
        yield x[first:end].to(torch.float32, copy=True)
