"""The C kernels. Importing this fails if they were not built."""

import os
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from batchmill.kernels import host
from batchmill.kernels.cpu.arrays import as_array, norm_arguments
from batchmill.kernels.cpu.attention import CpuAttention
from batchmill.kernels.cpu.encoder import attend_packed, mean_pool
from batchmill.kernels.cpu.linear import CpuGroupedLinear, CpuLinear
from batchmill.kernels.cpu.recurrent import convolution, recurrence
from batchmill.kernels.cpu.rows import CpuRouter, gated_activation, layer_norm, rms_norm, soft_cap
from batchmill.kernels.cpu.sampler import CpuSampler
from batchmill.kernels.interface import KernelSpec, UnusableDevice
from batchmill.kernels.ops.attention import AttentionSpec
from batchmill.kernels.ops.encoder import EncoderAttention, MeanPool
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.ops.recurrent import Convolution, Recurrence
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.ops.rows import GatedActivation, LayerNorm, Norm, SoftCap
from batchmill.kernels.ops.sampler import SamplerSpec

ISAS = ("portable", "avx2", "avx512", "avx512bf16")  # each needs those before it
ISA_VARIABLE = "BATCHMILL_CPU_ISA"

_portable = import_module(f"{__name__}._portable")


@cache
def supported_isas() -> list[str]:
    """The instruction sets that this processor has and that were built; the fastest last."""
    usable = ISAS[: _portable.instruction_sets()]
    return [isa for isa in usable if find_spec(f"{__name__}._{isa}")]


def load_kernels() -> tuple[str, ModuleType]:
    """The fastest supported instruction set, up to the one that the environment names."""
    limit = os.environ.get(ISA_VARIABLE) or ISAS[-1]
    if limit not in ISAS:
        raise UnusableDevice(f"{ISA_VARIABLE} is {limit!r}; choose one of {', '.join(ISAS)}.")
    isa = [isa for isa in supported_isas() if ISAS.index(isa) <= ISAS.index(limit)][-1]
    return isa, import_module(f"{__name__}._{isa}")


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    branch_rows: tuple[int, ...] = (1, 2, 3, 4, 5, 13, 197)  # each tile height; tiles; bands
    activation_dtypes: tuple[torch.dtype, ...] = (torch.float32,)

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int | None = None,
        kernels: tuple[str, ModuleType] | None = None,
    ) -> None:
        self.dtype = dtype
        self.isa: str | None
        self.isa, self._native = kernels or load_kernels()
        self._native.use_threads(threads or host.usable_cores())
        self._native.keep_freed_memory()
        torch.set_num_threads(1)  # its idle threads would spin on the cores that ours need

    def make(self, spec: KernelSpec[Any]) -> Any:
        native = self._native
        match spec:
            case Projection():
                return CpuLinear(native, spec, self.dtype)
            case GroupedProjection():
                return CpuGroupedLinear(native, spec, self.dtype)
            case RouterSpec():
                return CpuRouter(native, spec)
            case Norm():
                return partial(rms_norm, native, norm_arguments(spec))
            case LayerNorm():
                return partial(
                    layer_norm, native, norm_arguments(spec), as_array(spec.bias, torch.float32)
                )
            case GatedActivation():
                return partial(gated_activation, native, spec.activation)
            case SoftCap():
                return partial(soft_cap, native, spec.cap)
            case Convolution():
                return convolution(native, spec)
            case Recurrence():
                return recurrence(native, spec)
            case AttentionSpec():
                return CpuAttention(native, spec, narrow=self.dtype != torch.float32)
            case EncoderAttention():
                return partial(attend_packed, native, spec, self.dtype != torch.float32)
            case MeanPool():
                return partial(mean_pool, native)
            case SamplerSpec():
                return CpuSampler(native, spec.tokens)
        raise NotImplementedError("there is no C kernel for it")
