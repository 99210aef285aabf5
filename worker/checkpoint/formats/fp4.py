"""NVFP4 and MXFP4: two e2m1 codes in a byte, the first in its low half.

NVFP4 has an FP8 scale for each 16 inputs, and a global one. MXFP4 has a power of two for each 32.
"""

from dataclasses import replace

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding
from batchmill.worker.checkpoint.formats.module import Groups, Module
from batchmill.worker.checkpoint.matrix import Matrix, span
from batchmill.worker.errors import ModelError
from batchmill.worker.models.quantization.layouts import MXFP4_GROUP, NVFP4_GROUP

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_LARGEST_EXPONENT = 252  # above it the largest code is infinite, and 255 is NaN


def holds_fp4(module: Module) -> bool:
    return module.entry(_codes_suffix(module)).dtype == torch.uint8


def read_fp4(module: Module) -> Matrix:
    """Only the wanted rows of the scales are read, as a stack of experts has very many."""
    is_mx = module.entry("weight_scale").dtype in _EXPONENTS
    groups = Groups(module, MXFP4_GROUP if is_mx else NVFP4_GROUP)
    grid, dtypes = (module.outputs, groups.count), (torch.float8_e4m3fn, *_EXPONENTS)
    scales = module.read("weight_scale", grid, dtypes, module.rows)
    scales = _powers_of_two(module, scales) if is_mx else scales.bfloat16()
    matrix = groups.matrix(Encoding.FP4, 4, _codes(module, groups), scales)
    ones = torch.ones(len(scales), 1, device=scales.device)
    global_scales = ones if is_mx else _global_scales(module)
    return replace(matrix, weight=replace(matrix.weight, global_scales=global_scales))


def _codes_suffix(module: Module) -> str:
    return "weight_packed" if module.has("weight_packed") else "weight"


def _codes(module: Module, groups: Groups) -> Tensor:
    suffix, width = _codes_suffix(module), -(-module.inputs // 2)
    wanted = range(groups.columns.start // 2, -(-groups.columns.stop // 2))
    if len(module.entry(suffix).shape) < 4:
        return module.read(suffix, (module.outputs, width), None, module.rows, wanted)
    # gpt-oss stacks them as [experts, outputs, groups, the bytes of a group].
    grid = module.outputs * groups.count, width // groups.count
    rows = range(module.rows.start * groups.count, module.rows.stop * groups.count)
    return module.read(suffix, grid, None, rows).view(len(module.rows), -1)[:, span(wanted)]


def _powers_of_two(module: Module, stored: Tensor) -> Tensor:
    if int(stored.view(torch.uint8).max()) > _LARGEST_EXPONENT:
        raise _not_finite(module, "weight_scale")
    return stored.view(torch.float8_e8m0fnu).float().bfloat16()


def _global_scales(module: Module) -> Tensor:
    """ModelOpt multiplies by its own, and compressed-tensors divides. A stack has one a matrix."""
    divides = not module.has("weight_scale_2")
    suffix = "weight_global_scale" if divides else "weight_scale_2"
    if not module.has(suffix):
        raise ModelError(
            f"{module.name} is in NVFP4, but has no weight_global_scale or weight_scale_2."
        )
    stored = module.read(suffix).float().flatten()
    if len(stored) not in (1, matrices := module.matrices(_codes_suffix(module))):
        raise module.misshapen(suffix, f"a value for each of {matrices} matrices")
    if not (factors := 1 / stored if divides else stored).isfinite().all():
        raise _not_finite(module, suffix)
    rows = torch.arange(module.rows.start, module.rows.stop, device=stored.device)
    return factors[rows // (module.outputs // len(stored)), None]


def _not_finite(module: Module, suffix: str) -> ModelError:
    return ModelError(
        f"Tensor {module.stored_name(suffix)} makes weights NaN or infinite, so the checkpoint is "
        "broken. Download or quantize it again."
    )
