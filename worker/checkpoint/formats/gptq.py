"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

Layers may differ in width and group size, so each one's are read from its own tensors.
"""

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, unpack_bits
from batchmill.worker.checkpoint.formats.module import Groups, Module, word_count
from batchmill.worker.checkpoint.matrix import Matrix, span
from batchmill.worker.checkpoint.tensors import WORDS
from batchmill.worker.errors import ModelError
from batchmill.worker.models.quantization.layouts import GPTQ_BITS, GptqLayout

# Version 1 stores each zero point less one. Writers subtract from whole words, so a zero point of
# 0 borrows from the next field, and only adding to whole words undoes that.
V1_WORD_OFFSETS = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
OLD_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)  # older GPTQModel's: not one a field


class Gptq:
    def __init__(self, layout: GptqLayout) -> None:
        self.name = layout.name
        self._layout = layout
        self._bits = (layout.bits, *GPTQ_BITS)

    def read(self, module: Module) -> Matrix | None:
        if not module.has("qweight"):
            return None
        bits = module.packed_bits("qweight", module.grid("qweight")[0], self._bits)
        groups = Groups.from_index(module, "g_idx") or self._plain_groups(module)
        grid = word_count(module.inputs, bits), module.outputs
        words = module.read("qweight", grid, WORDS, groups.words(bits), module.rows)
        codes = words.view(torch.int32).T.flatten().view(torch.uint8).view(len(module.rows), -1)
        scales = module.read("scales", (groups.count, module.outputs), columns=module.rows)
        stored = module.read("qzeros", (groups.count, word_count(module.outputs, bits)), WORDS)
        zeros = self._zero_points(module, stored.view(torch.int32), bits)
        return groups.matrix(Encoding.INT, bits, codes, scales.T, zeros.T[span(module.rows)])

    def _plain_groups(self, module: Module) -> Groups:
        count, rules = module.grid("scales")[0], self._layout.group_sizes
        return Groups(module, module.block_size("scales", module.inputs, count, rules))

    def _zero_points(self, module: Module, stored: Tensor, bits: int) -> Tensor:
        def fields(*offsets: int) -> Tensor:
            cycle = torch.tensor(offsets, device=stored.device).repeat(stored.shape[1])
            words = (stored + cycle[: stored.shape[1]]).to(torch.int32)  # modulo 2^32
            return unpack_bits(words.view(torch.uint8), bits, module.outputs)

        if is_v2 := self._layout.version == "gptq_v2":
            zeros = fields(0)
        elif bits != 3:
            zeros = fields(V1_WORD_OFFSETS[bits])
        else:
            zeros = self._choose_3_bit((fields(0) + 1) % 8, fields(*OLD_3_BIT_OFFSETS))
        # A symmetric layer's zero points are known, so they show a wrongly stated version.
        mistaken = (1 << (bits - 1)) + (-1 if is_v2 else 1)
        if self._layout.symmetric and (zeros == mistaken).all():
            setting, v1, v2 = self._layout.version_setting
            stated, other = (v2, v1) if is_v2 else (v1, v2)
            raise ModelError(
                f"Tensor {module.name}.qzeros is in the '{other}' layout, not the stated "
                f"'{stated}'. Set {setting} to '{other}' in the model's settings."
            )
        return zeros

    def _choose_3_bit(self, standard: Tensor, old: Tensor) -> Tensor:
        """Real zero points lie near the middle of the range; misread ones scatter all over it."""

        def spread(zeros: Tensor) -> int:
            return int((2 * zeros.long() - 7).square().sum())

        maybe_old = self._layout.maybe_old_3_bit
        if (old == 4).all() or (maybe_old and 2 * spread(old) < spread(standard)):
            return old
        return standard
