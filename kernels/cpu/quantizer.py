"""The conversions of `kernels.quantize`, in C, on the threads of the back end if there is one."""

from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import rotation_argument


class CpuQuantizer:
    def __init__(self, isa: str, native: ModuleType) -> None:
        self._native = native
        self.bounds_norms = isa == "avx2"

    def rotate(self, rows: Tensor, width: int) -> Tensor:
        self._native.rotate(rows.numpy(), rotation_argument(width))
        return rows

    def to_int8(self, sub_blocks: Tensor, limits: tuple[float, float]) -> tuple[Tensor, ...]:
        rows = sub_blocks.flatten(1).numpy()
        results = torch.empty(rows.shape, dtype=torch.uint8), torch.empty(len(rows), 1)
        self._native.to_int8(rows, *limits, *map(Tensor.numpy, results))
        return results

    def to_int4(
        self, sub_blocks: Tensor, importance: Tensor, limits: tuple[float, float]
    ) -> tuple[Tensor, ...]:
        rows, scales = sub_blocks.flatten(1).numpy(), torch.empty(sub_blocks.shape[:2])
        codes = torch.empty(len(rows), rows.shape[1] // 2, dtype=torch.uint8)
        zeros, row_scales = torch.empty_like(scales, dtype=torch.uint8), torch.empty(len(rows), 1)
        results = codes, scales, zeros, row_scales
        self._native.to_int4(
            rows, importance.flatten().numpy(), *limits, *map(Tensor.numpy, results)
        )
        return results
