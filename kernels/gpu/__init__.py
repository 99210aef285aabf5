"""The kernels in Triton, for NVIDIA GPUs from Ampere on. On a CPU they run in its interpreter.

No call waits for the device or reads a tensor on the host, so a step can be captured as a CUDA
graph. No kernel uses atomics, and none is compiled anew for another number of rows.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from batchmill.kernels.gpu import tiles
from batchmill.kernels.gpu.attention import TritonAttention
from batchmill.kernels.gpu.encoder import TritonEncoderAttention, WithGelu, layer_norm, mean_pool
from batchmill.kernels.gpu.experts import TritonRouter
from batchmill.kernels.gpu.launch import INTERPRETED
from batchmill.kernels.gpu.linear import TritonGroupedLinear, TritonLinear
from batchmill.kernels.gpu.prepare import rms_norm
from batchmill.kernels.gpu.recurrent import TritonConvolution, TritonRecurrence
from batchmill.kernels.gpu.rows import aligned, gated_activation, norm_on, soft_cap
from batchmill.kernels.gpu.sampler import TritonSampler
from batchmill.kernels.interface import KernelSpec
from batchmill.kernels.ops.attention import AttentionSpec
from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.ops.recurrent import Convolution, Recurrence
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.ops.rows import GatedActivation, LayerNorm, Norm, SoftCap
from batchmill.kernels.ops.sampler import SamplerSpec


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
        self._card = tiles.card_for(isa)._replace(
            waits=_overwrites_operands(isa), splits_bytes=isa.startswith("sm_8")
        )
        self.branch_rows = self._card.branch_rows
        self.activation_dtypes = tuple(dict.fromkeys([dtype, torch.float32]))

    def make(self, spec: KernelSpec[Any]) -> Any:
        card, device, dtype = self._card, self.device, self.dtype
        match spec:
            case Projection(gelu=True):
                return WithGelu(TritonLinear(spec, card, device, dtype), card)
            case Projection():
                return TritonLinear(spec, card, device, dtype)
            case GroupedProjection():
                return TritonGroupedLinear(spec.experts, spec.biases, spec, card, device, dtype)
            case RouterSpec():
                return TritonRouter(spec, card, device)
            case Norm():
                return partial(rms_norm, card, norm_on(device, spec))
            case LayerNorm():
                weight, bias = (
                    aligned(t.to(device, torch.float32)) for t in (spec.weight, spec.bias)
                )
                return partial(layer_norm, card, LayerNorm(weight, bias, float(spec.eps)))
            case GatedActivation():
                return partial(gated_activation, card, spec.activation)
            case SoftCap():
                return partial(soft_cap, card, float(spec.cap))
            case Convolution():
                return TritonConvolution(spec, card, device)
            case Recurrence():
                return TritonRecurrence(spec, device)
            case AttentionSpec():
                return TritonAttention(spec, card, device, dtype)
            case EncoderAttention():
                return TritonEncoderAttention(spec, card, dtype)
            case MeanPool():
                return partial(mean_pool, card)
            case SamplerSpec():
                return TritonSampler(spec.tokens, card)
        raise NotImplementedError("there is no Triton kernel for it")


def _overwrites_operands(isa: str) -> bool:
    """Whether Triton may unpack weights into registers that the tensor cores are still reading.

    See github.com/triton-lang/triton/issues/9433. Only Hopper's tensor cores read them late.
    Triton 3.8 still does it in some variants, so no release is trusted.
    """
    return isa == "sm_90"


def _check_interpreter(dtype: torch.dtype) -> None:
    if not INTERPRETED or isinstance(tl.sum, triton.JITFunction):
        raise ValueError("to run Triton on a CPU, set TRITON_INTERPRET=1 before it is imported")
    if dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter cannot compute in bfloat16: use float16 or float32")
