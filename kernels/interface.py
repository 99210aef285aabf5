"""What a back end is. `ops/` has the operations that it implements.

A spec is the data that is fixed when a model loads: weights, options, and every size but the number
of rows. A back end makes a kernel from it, with the weights in its own layout. So a model uses only
the kernels that it asked for, and each can be checked, or replaced, as it is made.

Every kernel is batch-invariant: the bits of a row's result depend on that row alone (for
attention, on its sequence's tokens so far), never on its place, its neighbours or the threads.

Activations are contiguous, one row a token. The residual stream and logits are float32, and so are
the inputs of a norm or a `full_precision` projection. Other activations have any of the back end's
`activation_dtypes`: float32, and on the Triton back end also the run's `dtype`.
"""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

import torch

BLOCK_TOKENS = 32  # tokens in a block of the KV cache
WINDOW_TILE = 128  # behind a sliding window, attention skips whole tiles of this many tokens
NO_TOKEN = -1  # stands for the choice from a row that has none

Kernel = TypeVar("Kernel")


class UnusableDevice(ValueError):
    """The machine options ask for something that this machine does not have."""


class KernelSpec(ABC, Generic[Kernel]):
    """The base of each operation's spec, which is a frozen dataclass."""

    @abstractmethod
    def label(self) -> str:
        """The kernel's name in logs and manifests. Fingerprints hold it, so it must not change."""

    @abstractmethod
    def reference(self, device: torch.device, dtype: torch.dtype) -> Kernel:
        """The kernel in plain torch, which defines the right result."""


class Backend(Protocol):
    """Makes kernels for one device and one dtype.

    `dtype` is that of the KV cache. With float32, nothing is ever rounded below float32. With a
    16-bit type, a back end may also round a matmul's inputs: to that type, or to int8 in groups.
    """

    name: str
    device: torch.device
    dtype: torch.dtype
    isa: str | None  # the instruction set in use, such as avx512 or sm_90
    branch_rows: tuple[int, ...]  # row counts that between them reach every branch of a kernel
    activation_dtypes: tuple[torch.dtype, ...]  # that its kernels return, and so also take

    def make(self, spec: KernelSpec[Kernel]) -> Kernel:
        """Raises NotImplementedError for an operation that the back end lacks."""


def labelled(name: str, **options: object) -> str:
    """A label: the name, and then each option that is set."""
    return " ".join([name, *(key for key, value in options.items() if value)])
