"""The kernels in Triton, for NVIDIA GPUs from Ampere on. On a CPU they run in its interpreter.

No call waits for the device or reads a tensor on the host, so a step can be captured as a CUDA
graph. No kernel uses atomics, and none is compiled anew for another number of rows.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl

from batchmill.kernels.gpu import tiles
from batchmill.kernels.gpu.attention import TritonAttention
from batchmill.kernels.gpu.experts import TritonRouter
from batchmill.kernels.gpu.launch import INTERPRETED
from batchmill.kernels.gpu.linear import TritonGroupedLinear, TritonLinear
from batchmill.kernels.gpu.rows import gated_activation, norm_on, prepare_rows
from batchmill.kernels.gpu.sampler import TritonSampler
from batchmill.kernels.interface import AttentionSpec, Norm, Projection, RowKernel
from batchmill.kernels.weights import Weight


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        if device.type == "cpu" or INTERPRETED:
            _check_interpreter(dtype)
            isa = tiles.INTERPRETER
        else:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device
            isa = f"sm_{triton.runtime.driver.active.get_current_target().arch}"
        self.isa: str | None = isa
        self._card = tiles.card_for(isa)._replace(waits=_overwrites_operands(isa))
        self.branch_rows = self._card.branch_rows
        self.activation_dtypes = tuple(dict.fromkeys([dtype, torch.float32]))

    def linear(self, projection: Projection) -> TritonLinear:
        return TritonLinear(projection, self._card, self.device, self.dtype)

    def grouped_linear(
        self, experts: Sequence[Weight], gated: bool, slots: int
    ) -> TritonGroupedLinear:
        return TritonGroupedLinear(experts, None, gated, self._card, self.device, self.dtype)

    def mixer(self, experts: int, slots: int, renormalize: bool, width: int | None) -> TritonRouter:
        return TritonRouter(slots, renormalize, self._card)

    def rms_norm(self, norm: Norm) -> RowKernel:
        norm = norm_on(self.device, norm)
        return partial(prepare_rows, self._card, dtype=torch.float32, norm=norm)

    def gated_activation(self, width: int) -> RowKernel:
        return partial(gated_activation, self._card)

    def attention(self, spec: AttentionSpec) -> TritonAttention:
        return TritonAttention(spec, self._card, self.device, self.dtype)

    def sampler(self, tokens: int, width: int) -> TritonSampler:
        return TritonSampler(tokens, self._card)


def _overwrites_operands(isa: str) -> bool:
    """Whether Triton would unpack weights into registers that the tensor cores are still reading.

    See github.com/triton-lang/triton/issues/9433. Only Hopper's tensor cores read them late.
    """
    return isa == "sm_90" and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)


def _check_interpreter(dtype: torch.dtype) -> None:
    if not INTERPRETED or isinstance(tl.sum, triton.JITFunction):
        raise ValueError("to run Triton on a CPU, set TRITON_INTERPRET=1 before it is imported")
    if dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter cannot compute in bfloat16: use float16 or float32")
