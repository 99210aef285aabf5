"""QuIP# with the 2-bit E8P12 codebook, as QuIP-for-all writes it."""

import torch

from batchmill.kernels.weights import Encoding, Weight
from batchmill.worker.checkpoint.formats.module import Module
from batchmill.worker.checkpoint.matrix import Matrix, Side
from batchmill.worker.errors import ImpossibleSplit, unsupported
from batchmill.worker.models.quantization.layouts import QuipLayout

LARGEST_FIXED_HADAMARD = 252


class Quip:
    def __init__(self, layout: QuipLayout) -> None:
        self.name = layout.name
        self._stored_rotations = layout.stored_rotations

    def read(self, module: Module) -> Matrix | None:
        if not module.has("Qidxs"):
            return None
        if (len(module.rows), len(module.columns)) != (module.outputs, module.inputs):
            raise ImpossibleSplit(
                "QuIP# rotates each layer as a whole, so it cannot be split over devices. "
                "Set --tensor-parallel to 1."
            )
        before = self._side(module, "SU", "had_left", module.inputs)
        after = self._side(module, "SV", "had_right", module.outputs)
        indices = module.read("Qidxs", (after.size, before.size // 8), (torch.int16, torch.uint16))
        scale = module.read("Wscale").float().view(-1, 1)
        if len(scale) not in (1, after.size):
            raise module.misshapen("Wscale", f"1 or {after.size} values")
        module.tensors.unread.discard(f"{module.name}.weight")  # a placeholder
        scales = scale.expand(after.size, 1).contiguous()
        weight = Weight(Encoding.E8P, 2, before.size, indices.view(torch.uint8), scales)
        return Matrix(weight, sides=(before, after))

    def _side(self, module: Module, factors_suffix: str, rotation_suffix: str, size: int) -> Side:
        factors = torch.ones(size)
        if module.has(factors_suffix):
            factors = module.read(factors_suffix, (1, size))[0].float()
        power_of_two = size & -size
        odd = size // power_of_two
        if odd == 1:
            return Side(factors, torch.ones(1, 1), size)
        if self._stored_rotations:
            return Side(factors, module.read(rotation_suffix, (odd, odd)).float(), size)
        if power_of_two >= 4 and 4 * odd <= LARGEST_FIXED_HADAMARD:
            raise unsupported(
                f"QuIP# with use_rand false, whose Hadamard matrix of order {4 * odd} for "
                f"{module.name} is not in the checkpoint,"
            )
        return Side(factors, torch.ones(1, 1), 1 << size.bit_length())
