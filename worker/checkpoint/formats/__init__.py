"""The quantized formats. Each converts a module's tensors into a `Weight`, without loss."""

from batchmill.worker.checkpoint.formats.awq import Awq
from batchmill.worker.checkpoint.formats.gptq import Gptq
from batchmill.worker.checkpoint.formats.module import Format
from batchmill.worker.checkpoint.formats.quip import Quip
from batchmill.worker.checkpoint.formats.scaled import ScaledWeights
from batchmill.worker.fields import Fields
from batchmill.worker.models.quantization import layout_of
from batchmill.worker.models.quantization.layouts import (
    AwqLayout,
    GptqLayout,
    QuipLayout,
    ScaledLayout,
)


def format_for(settings: Fields) -> Format | None:
    """None for a float checkpoint."""
    match layout := layout_of(settings):
        case GptqLayout():
            return Gptq(layout)
        case AwqLayout():
            return Awq(layout)
        case QuipLayout():
            return Quip(layout)
        case ScaledLayout():
            return ScaledWeights(layout)
        case None:
            return None
