"""The back end in plain torch: what the others are checked against, and their fallback.

torch's operators may sum in another order when a shape or the thread count changes. So the
references work on one row at a time or on row tiles of one shape, and on one thread of a CPU.
"""

import torch

from batchmill.kernels.interface import Kernel, KernelSpec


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

    def make(self, spec: KernelSpec[Kernel]) -> Kernel:
        return spec.reference(self.device, self.dtype)
