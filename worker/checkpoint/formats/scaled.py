"""compressed-tensors and plain FP8: signed codes [N, K], and a scale for each block of them.

The weights are used as stored and activations are never quantized, so activation and KV-cache
scales go unused.
"""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, unpack_bits
from batchmill.worker.checkpoint.formats.module import Groups, Module, Rule, word_count
from batchmill.worker.checkpoint.matrix import Matrix, span
from batchmill.worker.checkpoint.tensors import FLOATS, INDICES, WORDS
from batchmill.worker.errors import unsupported
from batchmill.worker.fields import Fields

LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense")
PACKED_BITS = (4, 8, 2)


class ScaledWeights:
    def __init__(self, name: str, blocks: Mapping[str, Sequence[int]]) -> None:
        """`blocks` gives, by pattern of module names, the (outputs, inputs) that share a scale."""
        self.name = name
        self._heights = [Rule(block[0], pattern) for pattern, block in blocks.items()]
        self._widths = [Rule(block[-1], pattern) for pattern, block in blocks.items()]

    def read(self, module: Module) -> Matrix | None:
        suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        if not module.has(suffix):
            return None
        scales = module.read(suffix, dtypes=(*FLOATS, torch.float8_e8m0fnu))
        scales = scales if scales.dtype in FLOATS else scales.float()
        if len(module.tensors.entry(f"{module.name}.{suffix}").shape) == 1:
            scales = scales.T  # one for each output, or one for all
        height = module.block_size(suffix, module.outputs, scales.shape[0], self._heights)
        width = module.block_size(suffix, module.inputs, scales.shape[1], self._widths)
        groups = Groups.from_index(module, "weight_g_idx") or Groups(module, width)
        if groups.count != scales.shape[1]:
            raise module.misshapen(suffix, f"{groups.count} groups of inputs")

        encoding, bits, codes = _codes(module, groups)
        rows = torch.arange(module.outputs, device=scales.device)[span(module.rows)] // height
        zeros = _zero_points(module, encoding, bits, scales)
        zeros = zeros[rows] if isinstance(zeros, Tensor) else zeros
        return groups.matrix(encoding, bits, codes, scales[rows], zeros)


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


def compressed_tensors(settings: Fields) -> ScaledWeights:
    if settings.section("transform_config"):
        raise unsupported("compressed-tensors with a transform_config (SpinQuant, QuIP)")
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors in the sparse layout '{sparse}'")
    schemes, blocks = set(), {}
    for group in settings.section("config_groups").sections().values():
        layout = group.text("format", settings.text("format", "dense"))
        if layout not in (*LAYOUTS, "mixed-precision"):
            raise unsupported(f"compressed-tensors in the '{layout}' layout")
        if not (weights := group.section("weights")):
            continue
        floating = weights.text("type", "int") == "float"
        bits = weights.integer("num_bits", 8)
        scheme = f"{'fp' if floating else 'int'}{bits}"
        if bits not in ((8,) if floating else PACKED_BITS):
            raise unsupported(f"compressed-tensors with {scheme} weights")
        schemes.add(scheme)
        group_size = weights.integer("group_size", -1, least=-1)
        for target in group.items("targets", str):
            blocks[_pattern(target)] = _block_structure(weights) or [1, group_size]
    by_rank = {pattern: block for (_, pattern), block in sorted(blocks.items())}
    return ScaledWeights("-".join(["compressed-tensors", *sorted(schemes)]), by_rank)


def _block_structure(weights: Fields) -> list[int]:
    """Older writers spell it as text, such as "128x128"."""
    given = weights.values.get("block_structure")
    if isinstance(given, str) and (sizes := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", given)):
        return [int(size) for size in sizes.groups()]
    return weights.items("block_structure", int)


def _pattern(target: str) -> tuple[int, str]:
    """A target's rank and pattern: an exact name beats an expression, which beats a class."""
    if target.startswith("re:"):
        return 1, target.removeprefix("re:")
    return (2, "") if target[:1].isupper() else (0, f"{re.escape(target)}$")


def fp8(settings: Fields) -> ScaledWeights:
    if (kind := settings.text("fmt", "e4m3")) != "e4m3":
        raise unsupported(f"FP8 of the type {kind}")
    return ScaledWeights("fp8", {"": settings.items("weight_block_size", int) or [1, 1]})
