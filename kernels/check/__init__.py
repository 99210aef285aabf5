"""No kernel is trusted: each kind is tried on the device as it is made.

It must come near the reference, and give a row the same bits in every batch.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from batchmill.kernels.check import attention, products, rows
from batchmill.kernels.check.trial import Trial
from batchmill.kernels.interface import (
    Attention,
    AttentionSpec,
    Backend,
    GroupedLinear,
    Linear,
    Norm,
    Projection,
    Router,
    RowKernel,
    SamplingKernel,
)
from batchmill.kernels.reference import ReferenceBackend
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.kernels.weights import Encoding, Weight

# In the units of `comparison.distance`, where a kernel that returns zeros scores 1.
_FLOAT32_TOLERANCE = 0.0002
_HALF_TOLERANCE = 0.025
_INT8_TOLERANCE = 0.06

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    kernel: str
    error: float
    tolerance: float
    exception: str | None = None
    same_bits: bool = True  # for each row, wherever it stood in whichever batch

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and self.same_bits

    @property
    def reason(self) -> str:
        """Why the kernel failed, in one line. Empty if it passed."""
        if self.passed:
            return ""
        if self.exception:
            return self.exception.partition("\n")[0]
        if self.error <= self.tolerance:
            return "a row's bits depend on its batch"
        return f"error {self.error:.3g}, tolerance {self.tolerance}"


class CheckedBackend:
    """A back end whose failing kernels are replaced by the reference's."""

    _CONSEQUENCE = "The slow reference replaces it."

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self.device = backend.device
        self.dtype = backend.dtype
        self.isa = backend.isa
        self.branch_rows = backend.branch_rows
        self.activation_dtypes = backend.activation_dtypes
        self.verdicts: dict[str, Verdict] = {}
        self.seconds = 0.0  # spent on checks
        self._backend = backend
        self._standard = ReferenceBackend(backend.device, torch.float32)
        self._fallback = ReferenceBackend(backend.device, backend.dtype)

    @property
    def fallbacks(self) -> list[str]:
        return [kernel for kernel, verdict in self.verdicts.items() if not verdict.passed]

    def linear(self, projection: Projection) -> Linear:
        traits = ("norm", "bias", "gated", "full_precision", "float32_output")
        named = [trait for trait in traits if _is_set(getattr(projection, trait))]
        kernel = " ".join(["linear", _describe(projection.weight), *named])
        exact = projection.full_precision
        tolerance = _FLOAT32_TOLERANCE if exact else self._tolerance(projection.weight)
        return self._vet(kernel, tolerance, partial(products.linear, projection)).linear(projection)

    def grouped_linear(self, experts: Sequence[Weight], gated: bool, slots: int) -> GroupedLinear:
        like, count = experts[0], len(experts)
        kernel = f"grouped_linear {_describe(like)} {slots} of {count}{' gated' * gated}"
        trial = partial(products.grouped_linear, like, count, gated, slots)
        return self._vet(kernel, self._tolerance(like), trial).grouped_linear(experts, gated, slots)

    def mixer(self, experts: int, slots: int, renormalize: bool, width: int | None) -> Router:
        kernel = f"mixer {slots} of {experts}{' renormalized' * renormalize}"
        kernel += f" width {width}" * _is_set(width)
        options = experts, slots, renormalize, width
        return self._vet(kernel, _FLOAT32_TOLERANCE, partial(rows.mixer, *options)).mixer(*options)

    def rms_norm(self, norm: Norm) -> RowKernel:
        trial = partial(rows.rms_norm, len(norm.weight))
        return self._vet(f"rms_norm {len(norm.weight)}", _FLOAT32_TOLERANCE, trial).rms_norm(norm)

    def gated_activation(self, width: int) -> RowKernel:
        kernel, trial = f"gated_activation {width}", partial(rows.gated_activation, width)
        return self._vet(kernel, self._tolerance(), trial).gated_activation(width)

    def attention(self, spec: AttentionSpec) -> Attention:
        kernel = f"attention {spec.heads}/{spec.kv_heads}x{spec.head_dim}"
        kernel += " window" * _is_set(spec.window) + " norm" * _is_set(spec.query_norm)
        trial = partial(attention.attention, spec)
        return self._vet(kernel, self._tolerance(), trial).attention(spec)

    def sampler(self, tokens: int, width: int) -> SamplingKernel:
        kernel, trial = f"sampler {tokens} of {width}", partial(rows.sampler, tokens, width)
        return self._vet(kernel, _FLOAT32_TOLERANCE, trial).sampler(tokens, width)

    def _tolerance(self, weight: Weight | None = None) -> float:
        if self.dtype == torch.float32:
            return _FLOAT32_TOLERANCE
        integers = weight is not None and weight.encoding in (Encoding.INT, Encoding.E8P)
        return _INT8_TOLERANCE if integers else _HALF_TOLERANCE

    def _vet(self, kernel: str, tolerance: float, run: Callable[[Trial], None]) -> Backend:
        """The back end to make this kind of kernel with. `kernel` must name all that selects the
        code, because each name is tried only once."""
        if isinstance(self._backend, ReferenceBackend):
            return self._backend
        if kernel not in self.verdicts:
            began = time.monotonic()
            trial = Trial(self._backend, self._standard)
            try:
                run(trial)
                found = trial.comparison
                verdict = Verdict(kernel, found.error, tolerance, same_bits=found.same_bits)
            except Exception as error:  # such as a kernel that this GPU cannot compile
                if is_out_of_memory(error):
                    raise
                verdict = Verdict(kernel, math.inf, tolerance, f"{type(error).__name__}: {error}")
            self.verdicts[kernel] = verdict
            self.seconds += time.monotonic() - began
            if not verdict.passed:
                log.warning(
                    "The %s kernel '%s' FAILED its check (%s). %s",
                    self.name,
                    kernel,
                    verdict.exception or verdict.reason,
                    self._CONSEQUENCE,
                )
        return self._backend if self.verdicts[kernel].passed else self._fallback


def _describe(weight: Weight) -> str:
    return f"{weight.format} {weight.outputs}x{weight.inputs}"


def _is_set(option: object) -> bool:
    return option is not None and option is not False
