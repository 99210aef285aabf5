"""compressed-tensors, ModelOpt and plain FP8: signed codes [N, K], and a scale for each block.

Layers may differ in type, so each one's is read from its own tensors.
"""

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, unpack_bits
from batchmill.worker.checkpoint.formats.fp4 import holds_fp4, read_fp4
from batchmill.worker.checkpoint.formats.module import Groups, Module, word_count
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.tensors import FLOATS, INDICES, WORDS
from batchmill.worker.errors import unsupported
from batchmill.worker.models.quantization.layouts import PACKED_BITS, ScaledLayout


class ScaledWeights:
    def __init__(self, layout: ScaledLayout) -> None:
        self.name = layout.name
        self._layout = layout

    def read(self, module: Module) -> Matrix | None:
        suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        if not module.has(suffix):
            return None
        if holds_fp4(module):
            return read_fp4(module)
        scales = module.read(suffix, dtypes=(*FLOATS, torch.float8_e8m0fnu))
        scales = scales if scales.dtype in FLOATS else scales.float()
        if len(module.entry(suffix).shape) == 1:
            scales = scales.T  # one for each output, or one for all
        rows = self._rows_of_scales(module, suffix, len(scales)).to(scales.device)
        width = module.block_size(suffix, module.inputs, scales.shape[1], self._layout.widths)
        groups = Groups.from_index(module, "weight_g_idx") or Groups(module, width)
        if groups.count != scales.shape[1]:
            raise module.misshapen(suffix, f"{groups.count} groups of inputs")

        encoding, bits, codes = _codes(module, groups)
        zeros = _zero_points(module, encoding, bits, scales)
        zeros = zeros[rows] if isinstance(zeros, Tensor) else zeros
        return groups.matrix(encoding, bits, codes, scales[rows], zeros)

    def _rows_of_scales(self, module: Module, suffix: str, count: int) -> Tensor:
        """Each wanted output's row among `count`. In a stack, no block spans two matrices."""
        matrices = module.matrices(suffix)
        if module.outputs % matrices:
            raise module.misshapen(suffix, f"scales for {module.outputs} outputs")
        outputs, blocks = module.outputs // matrices, count // matrices
        height = module.block_size(suffix, outputs, blocks, self._layout.heights)
        rows = torch.arange(module.rows.start, module.rows.stop)
        return rows // outputs * blocks + rows % outputs // height


def _codes(module: Module, groups: Groups) -> tuple[Encoding, int, Tensor]:
    """Integers come back as unsigned, offset by half their range."""
    if not module.has("weight_packed"):
        weight = module.read_weight((torch.int8, torch.float8_e4m3fn), groups.columns)
        if weight.dtype == torch.int8:
            return Encoding.INT, 8, weight.view(torch.uint8).bitwise_xor_(0x80)
        return Encoding.FP8, 8, weight.view(torch.uint8)
    if module.has("weight_shape"):
        *_, inputs = module.read("weight_shape", dtypes=INDICES)[0].tolist()
        if inputs != module.inputs:
            raise module.misshapen("weight_packed", f"{module.inputs} inputs, not {inputs}")
    bits = module.packed_bits("weight_packed", module.grid("weight_packed")[1], PACKED_BITS)
    grid = module.outputs, word_count(module.inputs, bits)
    words = module.read("weight_packed", grid, WORDS, module.rows, groups.words(bits))
    return Encoding.INT, bits, words.view(torch.uint8)


def _zero_points(module: Module, encoding: Encoding, bits: int, scales: Tensor) -> Tensor | int:
    """With the codes' offset, in the shape of the scales."""
    offset = 1 << (bits - 1) if encoding is Encoding.INT else 0
    if not module.has("weight_zero_point"):
        return offset
    stored = module.read("weight_zero_point", dtypes=None)
    rows, groups = scales.shape
    if encoding is Encoding.FP8:
        if stored.float().any():
            raise unsupported(f"An FP8 weight with zero points ({module.name})")
        return offset
    if stored.dtype in WORDS and stored.shape == (word_count(rows, bits), groups):
        packed = stored.view(torch.int32).T.flatten().view(torch.uint8).view(groups, -1)
        return unpack_bits(packed, bits, rows).T
    if stored.dtype != torch.int8 or stored.numel() != scales.numel():
        raise module.misshapen("weight_zero_point", f"{rows} x {groups} integers")
    return (stored.view(rows, groups).int() + offset).to(torch.uint8)
