"""The settings of compressed-tensors, ModelOpt, plain FP8 and gpt-oss's MXFP4.

The weights are used as stored and activations are never quantized, so what these say of
activations and of the KV cache goes unread.
"""

import re
from collections.abc import Mapping, Sequence

from batchmill.worker.errors import unsupported
from batchmill.worker.fields import Fields
from batchmill.worker.models.quantization.layouts import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    PACKED_BITS,
    Rule,
    ScaledLayout,
)

FP4_BY_GROUP = {NVFP4_GROUP: "nvfp4", MXFP4_GROUP: "mxfp4"}
COMPRESSED_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "dense",
    "mixed-precision",
    *(f"{scheme}-pack-quantized" for scheme in FP4_BY_GROUP.values()),
)
# Its other algorithms rescale the inputs, add a low-rank term, or pack in other ways.
MODELOPT_SCHEMES = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


def _in_blocks(name: str, blocks: Mapping[str, Sequence[int]]) -> ScaledLayout:
    """`blocks` gives, by pattern of module names, the (outputs, inputs) that share a scale."""
    heights = [Rule(block[0], pattern) for pattern, block in blocks.items()]
    widths = [Rule(block[-1], pattern) for pattern, block in blocks.items()]
    return ScaledLayout(name, heights, widths)


def compressed_tensors(settings: Fields) -> ScaledLayout:
    if settings.section("transform_config"):
        raise unsupported("compressed-tensors with a transform_config (SpinQuant, QuIP)")
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors in the sparse layout '{sparse}'")
    schemes, blocks = set(), {}
    for group in settings.section("config_groups").sections().values():
        layout = group.text("format", settings.text("format", "dense"))
        if layout not in COMPRESSED_LAYOUTS:
            raise unsupported(f"compressed-tensors in the '{layout}' layout")
        if not (weights := group.section("weights")):
            continue
        group_size = weights.integer("group_size", -1, least=-1)
        schemes.add(_compressed_scheme(weights, group_size))
        for target in group.items("targets", str):
            blocks[_pattern(target)] = _block_structure(weights) or [1, group_size]
    by_rank = {pattern: block for (_, pattern), block in sorted(blocks.items())}
    return _in_blocks("-".join(["compressed-tensors", *sorted(schemes)]), by_rank)


def _compressed_scheme(weights: Fields, group_size: int) -> str:
    floating = weights.text("type", "int") == "float"
    bits = weights.integer("num_bits", 8)
    if floating and bits == 4:
        if group_size not in FP4_BY_GROUP:
            raise unsupported(f"compressed-tensors with fp4 weights in groups of {group_size}")
        return FP4_BY_GROUP[group_size]
    scheme = f"{'fp' if floating else 'int'}{bits}"
    if bits not in ((8,) if floating else PACKED_BITS):
        raise unsupported(f"compressed-tensors with {scheme} weights")
    if floating and weights.text("scale_dtype", "").endswith("uint8"):
        raise unsupported("compressed-tensors with MXFP8 weights")
    return scheme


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


def fp8(settings: Fields) -> ScaledLayout:
    if (kind := settings.text("fmt", "e4m3")) != "e4m3":
        raise unsupported(f"FP8 of the type {kind}")
    return _in_blocks("fp8", {"": settings.items("weight_block_size", int) or [1, 1]})


def mxfp4(settings: Fields) -> ScaledLayout:
    return ScaledLayout("mxfp4")


def modelopt(settings: Fields) -> ScaledLayout | None:
    """None if it quantized only the KV cache. hf_quant_config.json nests the same settings."""
    settings = settings.section("quantization") or settings
    if "quant_algo" not in settings:
        return None
    parts, schemes = [settings], set()
    if settings.text("quant_algo").upper() == "MIXED_PRECISION":
        parts = [*settings.section("quantized_layers").sections().values()]
    for part in parts:
        algorithm = part.text("quant_algo")
        if not (scheme := MODELOPT_SCHEMES.get(algorithm.upper())):
            raise unsupported(f"ModelOpt's {algorithm}")
        if scheme == "nvfp4" and (size := part.integer("group_size", NVFP4_GROUP)) != NVFP4_GROUP:
            raise unsupported(f"ModelOpt's {algorithm} in groups of {size}")
        schemes.add(scheme)
    return ScaledLayout("-".join(["modelopt", *sorted(schemes)]))
