"""The quantized formats. Each converts a module's tensors into a `Weight`, without loss."""

from collections.abc import Callable

from batchmill.worker.checkpoint.formats.awq import Awq
from batchmill.worker.checkpoint.formats.gptq import Gptq
from batchmill.worker.checkpoint.formats.module import Format
from batchmill.worker.checkpoint.formats.quip import Quip
from batchmill.worker.checkpoint.formats.scaled import compressed_tensors, fp8
from batchmill.worker.errors import unsupported
from batchmill.worker.fields import Fields

FORMATS: dict[str, Callable[[Fields], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "quip": Quip,
}


def format_for(settings: Fields) -> Format | None:
    """None for a float checkpoint."""
    if not settings:
        return None
    method = settings.text(settings.first_of("quant_method", "method"))
    if method.lower() not in FORMATS:
        raise unsupported(f"The quantization method '{method}'")
    return FORMATS[method.lower()](settings)
