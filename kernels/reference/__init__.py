"""The kernels in plain torch: the specification, and the fallback.

torch's operators may sum in another order when a shape or the thread count changes. So these
work on one row at a time or on row tiles of one shape, and a CPU runs them on one thread.
"""

from collections.abc import Sequence

import torch

from batchmill.kernels.interface import AttentionSpec, Norm, Projection, RowKernel
from batchmill.kernels.reference.attention import ReferenceAttention
from batchmill.kernels.reference.linear import ReferenceGroupedLinear, ReferenceLinear
from batchmill.kernels.reference.router import ReferenceRouter
from batchmill.kernels.reference.rows import by_tiles, gated_activation, rms_norm
from batchmill.kernels.reference.sampler import ReferenceSampler
from batchmill.kernels.weights import Weight


class ReferenceBackend:
    name = "reference"
    isa: str | None = None
    branch_rows: tuple[int, ...] = (1,)
    activation_dtypes: tuple[torch.dtype, ...] = (torch.float32,)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        if device.type == "cpu":
            torch.set_num_threads(1)
        else:  # some containers make TF32 the default, which is too coarse to check against
            torch.set_float32_matmul_precision("highest")

    def linear(self, projection: Projection) -> ReferenceLinear:
        return ReferenceLinear(projection, self.device)

    def grouped_linear(
        self, experts: Sequence[Weight], gated: bool, slots: int
    ) -> ReferenceGroupedLinear:
        return ReferenceGroupedLinear([self.linear(Projection(w, gated=gated)) for w in experts])

    def mixer(
        self, experts: int, slots: int, renormalize: bool, width: int | None
    ) -> ReferenceRouter:
        return ReferenceRouter(slots, renormalize)

    def rms_norm(self, norm: Norm) -> RowKernel:
        return lambda x: by_tiles(lambda tile: rms_norm(tile, norm), x)

    def gated_activation(self, width: int) -> RowKernel:
        return lambda x: by_tiles(gated_activation, x)

    def attention(self, spec: AttentionSpec) -> ReferenceAttention:
        return ReferenceAttention(spec, self.device, self.dtype)

    def sampler(self, tokens: int, width: int) -> ReferenceSampler:
        return ReferenceSampler(tokens)
