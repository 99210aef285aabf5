"""The conversions of `kernels.quantize`, in C."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor


class CpuQuantizer:
    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def to_int8(self, runs: Tensor, run_length: float) -> tuple[Tensor, ...]:
        rows = runs.flatten(1).numpy()
        results = torch.empty(rows.shape, dtype=torch.uint8), torch.empty(len(rows), 1)
        self._native.to_int8(rows, run_length, *map(Tensor.numpy, results))
        return results

    def to_int4(
        self, groups: Tensor, importance: Tensor, trials: Sequence[float]
    ) -> tuple[Tensor, ...]:
        rows, scales = groups.flatten(1).numpy(), torch.empty(groups.shape[:2])
        codes = torch.empty(len(rows), rows.shape[1] // 2, dtype=torch.uint8)
        results = codes, scales, torch.empty_like(scales, dtype=torch.uint8)
        search = importance.flatten().numpy(), np.array(trials, np.float32)
        self._native.to_int4(rows, *search, *map(Tensor.numpy, results))
        return results
