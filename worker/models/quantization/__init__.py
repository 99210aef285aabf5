"""Reads a checkpoint's quantization settings, and refuses what cannot be loaded. No torch."""

from collections.abc import Callable

from batchmill.worker.errors import ModelError, unsupported
from batchmill.worker.fields import Fields
from batchmill.worker.models.quantization import integer, scaled
from batchmill.worker.models.quantization.auto_round import auto_round
from batchmill.worker.models.quantization.layouts import Layout

METHODS: dict[str, Callable[[Fields], Layout | None]] = {
    "gptq": integer.gptq,
    "awq": integer.awq,
    "quip": integer.quip,
    "auto-round": auto_round,
    "compressed-tensors": scaled.compressed_tensors,
    "fp8": scaled.fp8,
    "modelopt": scaled.modelopt,
    "mxfp4": scaled.mxfp4,
}


def layout_of(settings: Fields) -> Layout | None:
    """None for a float checkpoint."""
    if not settings:
        return None
    implied = "modelopt" if "quant_algo" in settings else None  # it once left its name out
    method = settings.text(settings.first_of("quant_method", "method"), implied)
    if method.lower() not in METHODS:
        raise unsupported(f"The quantization method '{method}'")
    return METHODS[method.lower()](settings)


def refuse_quantizing_twice(settings: Fields, scheme: str | None) -> None:
    """`scheme` is that of --quantize."""
    if scheme and (layout := layout_of(settings)):
        raise ModelError(
            f"This checkpoint is quantized already ({layout.name}), and rounding it "
            f"again to {scheme} would only lose accuracy. Leave out --quantize."
        )
