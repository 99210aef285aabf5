"""Where a matmul rounds its inputs to FP8. The Triton back end and the start-up check both ask."""

from batchmill.kernels.weights import Encoding, Format

SUMMED_INPUTS = 128  # the tensor cores sum this many products, and float32 sums the rest
_FIRST_CAPABILITY = 89


def has_fp8(isa: str | None) -> bool:
    """Triton's interpreter stands in for the newer cards."""
    if isa and isa.startswith("sm_"):
        return int(isa.removeprefix("sm_")) >= _FIRST_CAPABILITY
    return isa == "interpreter"


def fits_fp8(form: Format) -> bool:
    """Whether the weight's scale is the same throughout each of the tensor cores' sums."""
    is_plain = form.encoding is Encoding.FP8 and not form.reordered
    return is_plain and (form.group_size or 0) % SUMMED_INPUTS == 0
