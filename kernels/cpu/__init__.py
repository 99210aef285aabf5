"""The C kernels. Importing this fails if they were not built."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from batchmill.kernels import host
from batchmill.kernels.cpu.attention import CpuAttention
from batchmill.kernels.cpu.linear import CpuGroupedLinear, CpuLinear
from batchmill.kernels.cpu.quantizer import CpuQuantizer
from batchmill.kernels.cpu.rows import CpuGate, CpuNorm, CpuRouter
from batchmill.kernels.cpu.sampler import CpuSampler
from batchmill.kernels.interface import AttentionSpec, Norm, Projection, UnusableDevice
from batchmill.kernels.weights import Weight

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


def cpu_quantizer() -> CpuQuantizer:
    """It runs on the threads of the back end, if there is one."""
    return CpuQuantizer(load_kernels()[1])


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

    def linear(self, projection: Projection) -> CpuLinear:
        return CpuLinear(self._native, projection, self.dtype)

    def grouped_linear(
        self, experts: Sequence[Weight], gated: bool, slots: int
    ) -> CpuGroupedLinear:
        return CpuGroupedLinear(self._native, experts, gated, self.dtype)

    def mixer(self, experts: int, slots: int, renormalize: bool, width: int | None) -> CpuRouter:
        return CpuRouter(self._native, slots, renormalize)

    def rms_norm(self, norm: Norm) -> CpuNorm:
        return CpuNorm(self._native, norm)

    def gated_activation(self, width: int) -> CpuGate:
        return CpuGate(self._native)

    def attention(self, spec: AttentionSpec) -> CpuAttention:
        return CpuAttention(self._native, spec, narrow=self.dtype != torch.float32)

    def sampler(self, tokens: int, width: int) -> CpuSampler:
        return CpuSampler(self._native, tokens)
