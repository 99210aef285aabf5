"""No kernel is trusted: each distinct spec is tried on the device as it is made.

It must come near the reference, and give a row the same bits in every batch.
"""

import logging
import math
import time
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import torch

# Importing these registers their trials.
from batchmill.kernels.check import attention, encoder, linear, recurrent, rows, sampler  # noqa: F401
from batchmill.kernels.check.trial import EXAMPLES, TRIALS, Trial
from batchmill.kernels.interface import Backend, Kernel, KernelSpec
from batchmill.kernels.reference import ReferenceBackend
from batchmill.kernels.shortage import is_out_of_memory
from batchmill.kernels.weights import Weight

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
        self.verdicts: dict[Hashable, Verdict] = {}  # by the specs' signatures
        self.seconds = 0.0  # spent on checks
        self._backend = backend
        self._oracle = ReferenceBackend(backend.device, torch.float32)
        self._fallback = ReferenceBackend(backend.device, backend.dtype)

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts.values() if not verdict.passed]

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(verdict.kernel for verdict in self.failures))

    def make(self, spec: KernelSpec[Kernel]) -> Kernel:
        if isinstance(self._backend, ReferenceBackend):
            return self._backend.make(spec)
        key = _signature(spec)
        if key not in self.verdicts:
            began = time.monotonic()
            self.verdicts[key] = self._check(spec)
            self.seconds += time.monotonic() - began
        return (self._backend if self.verdicts[key].passed else self._fallback).make(spec)

    def make_examples(self) -> None:
        """Check every operation at a small size, as if a model used them all."""
        for examples in EXAMPLES:
            for spec in examples():
                self.make(spec)

    def _check(self, spec: KernelSpec[Kernel]) -> Verdict:
        run, trial, label = TRIALS[type(spec)], Trial(self._backend, self._oracle), spec.label()
        try:
            run(spec, trial)
            found = trial.comparison
            verdict = Verdict(label, found.error, trial.tolerance, same_bits=found.same_bits)
        except Exception as error:  # such as a kernel that this GPU cannot compile
            if is_out_of_memory(error):
                raise
            verdict = Verdict(label, math.inf, trial.tolerance, f"{type(error).__name__}: {error}")
        if not verdict.passed:
            message = "The %s kernel '%s' FAILED its check (%s). %s"
            log.warning(
                message, self.name, label, verdict.exception or verdict.reason, self._CONSEQUENCE
            )
        return verdict


def _signature(value: Any) -> Hashable:
    """A spec less the values of its tensors. Every field counts, so no option can go unchecked."""
    match value:
        case KernelSpec():
            return type(value), *map(_signature, vars(value).values())
        case Weight():
            return value.format, value.outputs, value.inputs
        case torch.Tensor():
            return value.shape
        case list() | tuple():
            return tuple(map(_signature, value))
    return cast(Hashable, value)
