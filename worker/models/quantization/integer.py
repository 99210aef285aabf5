"""The settings of GPTQ, AWQ and QuIP#."""

import re

from batchmill.worker.errors import unsupported
from batchmill.worker.fields import Fields
from batchmill.worker.models.quantization.layouts import (
    GPTQ_BITS,
    AwqLayout,
    GptqLayout,
    QuipLayout,
    Rule,
)

FIRST_KNOWN_STANDARD_GPTQMODEL = (7, 3, 6)


def gptq(settings: Fields) -> GptqLayout:
    version = settings.text(settings.first_of("checkpoint_format", "format"), "gptq")
    if settings.flag("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the '{version}' layout")
    if (word := settings.text("pack_dtype", "int32").removeprefix("torch.")) != "int32":
        raise unsupported(f"GPTQ with pack_dtype {word}")
    bits, sizes = settings.integer("bits"), []
    for pattern, overrides in [*settings.section("dynamic").sections().items(), ("", settings)]:
        variant = overrides.with_defaults(settings.values)
        if variant.integer("bits") not in GPTQ_BITS and not pattern.startswith("-:"):
            raise unsupported(f"GPTQ at {variant.integer('bits')} bits")
        size = variant.integer("group_size", -1, least=-1)
        sizes.append(Rule(size, pattern.removeprefix("+:")))
    symmetric, maybe_old = settings.flag("sym", True), _may_be_old_gptqmodel(settings)
    return GptqLayout(f"gptq-int{bits}", version, bits, sizes, symmetric, maybe_old)


def _may_be_old_gptqmodel(settings: Fields) -> bool:
    writers = " ".join(settings.section("meta").items("quantizer", str))
    version = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", writers)
    return bool(version and tuple(map(int, version.groups())) < FIRST_KNOWN_STANDARD_GPTQMODEL)


def awq(settings: Fields) -> AwqLayout:
    layout = settings.text(settings.first_of("version", "format"), "gemm").lower()
    if layout != "gemm":
        raise unsupported(f"AWQ in the '{layout}' layout")
    if (bits := settings.integer(settings.first_of("bits", "w_bit"), 4)) != 4:
        raise unsupported(f"AWQ at {bits} bits")
    size = settings.integer(settings.first_of("group_size", "q_group_size"), -1, least=-1)
    return AwqLayout("awq-int4", [Rule(size)])


def quip(settings: Fields) -> QuipLayout:
    if (codebook := settings.text("codebook")) != "E8P12":
        raise unsupported(f"QuIP# with the codebook {codebook}")
    return QuipLayout("quip-e8p12", settings.flag("use_rand", True))
