"""The settings of auto-round's own export, which borrows the layouts of other tools."""

from batchmill.worker.errors import unsupported
from batchmill.worker.fields import Fields
from batchmill.worker.models.quantization.layouts import (
    GPTQ_BITS,
    MXFP4_GROUP,
    NVFP4_GROUP,
    AwqLayout,
    GptqLayout,
    Layout,
    Rule,
    ScaledLayout,
)

PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "fp4",
}
FP4_TYPES = {("nv_fp", NVFP4_GROUP): "nvfp4", ("mx_fp", MXFP4_GROUP): "mxfp4"}
VERSION_SETTING = "packing_format", "auto_round:auto_gptq", "auto_round"
FLOAT_BITS = 16  # from here on, a layer is left alone


def auto_round(settings: Fields) -> Layout:
    stated = settings.text(settings.first_of("packing_format", "backend"), "auto_round:auto_gptq")
    if not (packing := PACKINGS.get(stated)):
        raise unsupported(f"auto-round with the packing_format '{stated}'")
    if settings.values.get("rotation_config") or settings.values.get("spinquant_config"):
        raise unsupported("auto-round with rotated weights")
    layers = _quantized_layers(settings)
    if packing == "fp4":
        return ScaledLayout("-".join(["auto-round", *sorted(set(map(_fp4, layers.values())))]))
    for layer in layers.values():
        _check_integers(layer, stated, (4,) if packing == "awq" else GPTQ_BITS)
    sizes = [Rule(it.integer("group_size", -1, least=-1), name) for name, it in layers.items()]
    bits = settings.integer("bits")
    name = f"auto-round-int{bits}"
    if packing == "awq":
        return AwqLayout(name, sizes)
    symmetric = all(layer.flag("sym", True) for layer in layers.values())
    return GptqLayout(name, packing, bits, sizes, symmetric, version_setting=VERSION_SETTING)


def _quantized_layers(settings: Fields) -> dict[str, Fields]:
    """By pattern. A key of extra_config is a layer's name, or else an expression, which yields."""
    extra = sorted(settings.section("extra_config").sections().items(), key=lambda it: "*" in it[0])
    layers = {}
    for pattern, overrides in [*extra, ("", settings)]:
        given = {key: value for key, value in overrides.values.items() if key in overrides}
        layer = Fields(overrides.source, {**settings.values, **given})
        if layer.integer("bits") < FLOAT_BITS:
            layers[pattern] = layer
    return layers


def _check_integers(layer: Fields, packing: str, widths: tuple[int, ...]) -> None:
    if (kind := layer.text("data_type", "int")) not in ("int", "int_sym", "int_asym"):
        raise unsupported(f"auto-round with the data_type '{kind}' in '{packing}'")
    if (bits := layer.integer("bits")) not in widths:
        raise unsupported(f"auto-round at {bits} bits in '{packing}'")
    if (bits := layer.integer("act_bits", FLOAT_BITS)) < FLOAT_BITS:  # it packs those otherwise
        raise unsupported(f"auto-round with integer weights and {bits}-bit activations")


def _fp4(layer: Fields) -> str:
    kind, bits, size = layer.text("data_type"), layer.integer("bits"), layer.integer("group_size")
    scheme = FP4_TYPES.get((kind.removesuffix("4"), size))
    if not scheme or bits != 4:
        raise unsupported(f"auto-round's '{kind}' at {bits} bits in groups of {size}")
    return scheme
