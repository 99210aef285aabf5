"""AWQ in its GEMM layout: 4-bit codes packed along the outputs, in an interleaved order."""

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, unpack_bits
from batchmill.worker.checkpoint.formats.module import Groups, Module
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.tensors import WORDS
from batchmill.worker.models.quantization.layouts import AwqLayout

FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)  # within a word


class Awq:
    def __init__(self, layout: AwqLayout) -> None:
        self.name = layout.name
        self._group_sizes = layout.group_sizes

    def read(self, module: Module) -> Matrix | None:
        if not module.has("qweight"):
            return None
        count = module.grid("scales")[0]
        size = module.block_size("scales", module.inputs, count, self._group_sizes)
        groups = Groups(module, size)
        width = -(-module.outputs // 8)
        words = range(module.rows.start // 8, -(-module.rows.stop // 8))
        stored = module.read("qweight", (module.inputs, width), WORDS, groups.columns, words)
        zeros = module.read("qzeros", (count, width), WORDS, columns=words)
        scales = module.read("scales", (count, module.outputs), columns=module.rows)

        outputs = torch.arange(module.rows.start, module.rows.stop, device=stored.device)
        in_word = torch.tensor(FIELD_OF_OUTPUT, device=stored.device)[outputs % 8]
        fields = (outputs // 8 - words.start) * 8 + in_word
        codes = _transpose_nibbles(stored.view(torch.uint8))[fields]
        zeros = unpack_bits(zeros.view(torch.uint8), 4, 8 * len(words)).T[fields]
        return groups.matrix(Encoding.INT, 4, codes, scales.T, zeros)


def _transpose_nibbles(packed: Tensor) -> Tensor:
    """uint8 [K, F / 2] -> [F, K / 2], without ever widening the codes."""
    if len(packed) % 2:
        packed = torch.nn.functional.pad(packed, (0, 0, 0, 1))
    even, odd = packed[0::2], packed[1::2]
    result = packed.new_empty(packed.shape[1], 2, len(even))
    result[:, 0] = (even & 0x0F | odd << 4).T
    result[:, 1] = (even >> 4 | odd & 0xF0).T
    return result.flatten(0, 1)
