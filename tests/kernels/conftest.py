"""The back ends that the conformance tests run on: Triton, and C in each instruction set."""

import pytest
import torch

from batchmill.kernels.reference import ReferenceBackend
from batchmill.kernels.select import choose_device, make_backend
from testkit.emulation import emulated_backend
from testkit.kernels import CPU


def _instruction_sets():
    try:
        from batchmill.kernels.cpu import supported_isas
    except ImportError:  # the C extension is optional
        return []
    return supported_isas()


def _case(name, dtype, isa=None):
    label = "-".join(filter(None, [name, isa, dtype]))
    marks = [pytest.mark.long] if label == "triton-float32" else []
    return pytest.param((name, getattr(torch, dtype), isa), id=label, marks=marks)


EMULATED = "avx512emulated"
DTYPES = ["float32", "float16", "bfloat16"]
FAST = [
    *(_case("triton", dtype) for dtype in DTYPES[: 3 if torch.cuda.is_available() else 2]),
    *(_case("cpu", dtype, isa) for isa in _instruction_sets() for dtype in DTYPES),
]
if "avx2" in _instruction_sets():  # with AVX-512 too, or the emulation would rot unseen
    FAST += [_case("cpu", dtype, EMULATED) for dtype in ("float32", "bfloat16")]


def _make(monkeypatch, name, dtype, isa):
    if isa == EMULATED:
        return emulated_backend(dtype)
    if isa:
        monkeypatch.setenv("BATCHMILL_CPU_ISA", isa)
    made = make_backend(name, CPU if name == "cpu" else choose_device("auto"), dtype)
    assert made.name == name
    return made


@pytest.fixture(params=FAST)
def backend(request, monkeypatch):
    return _make(monkeypatch, *request.param)


@pytest.fixture(params=[*FAST, _case("reference", "float32")])
def any_backend(request, monkeypatch):
    """The reference too, for promises that need nothing to compare with."""
    return _make(monkeypatch, *request.param)


@pytest.fixture
def reference():
    return ReferenceBackend(CPU, torch.float32)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)
