"""The start-up check passes sound kernels, reaches every branch, and notices a changed bit."""

import weakref
from dataclasses import dataclass, replace

import pytest
import torch

from batchmill.kernels.check import CheckedBackend, Verdict
from batchmill.kernels.check.trial import TRIALS
from batchmill.kernels.interface import KernelSpec
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.ops.recurrent import Convolution, Recurrence
from batchmill.kernels.ops.router import RouterSpec
from batchmill.kernels.ops.rows import GatedActivation, Norm, SoftCap
from batchmill.kernels.ops.sampler import SamplerSpec
from batchmill.kernels.quantize import quantize
from batchmill.kernels.reference import ReferenceBackend
from batchmill.kernels.samples import random_weight
from testkit.kernels import CPU, MAIN_FORMATS, attention_spec, random_norm
from testkit.sabotage import Overridden


class GpuInName(str):
    """A device that torch takes for the CPU, and the check for a GPU."""

    type = "cuda"


def checked(device=CPU, **factories):
    backend = ReferenceBackend(CPU, torch.float32)
    backend.isa = "avx2"
    backend.branch_rows = (3, 33)
    backend.activation_dtypes = (torch.float16, torch.float32)
    overridden = Overridden(backend, factories)
    overridden.device = device
    return CheckedBackend(overridden)


def make_each_kernel(backend):
    generator = torch.Generator().manual_seed(0)
    weight = random_weight(MAIN_FORMATS[2], 48, 128, generator)
    backend.make(Projection(weight))
    backend.make(GroupedProjection([weight] * 5, False, 2))
    backend.make(RouterSpec(5, 2, True, 72))
    backend.make(random_norm(72, generator))
    backend.make(GatedActivation(72))
    backend.make(attention_spec(2, 1, 16))
    backend.make(SamplerSpec(200, 203))
    backend.make(SoftCap(72, 30.0))
    backend.make(Convolution(torch.zeros(4, 8), torch.zeros(8), silu=True))
    backend.make(Recurrence(1, 2, 8, 8, torch.zeros(2), torch.zeros(2), None))


def with_fault(factory, method, fault):
    """A checked back end in which `fault(result, *arguments)` edits what one method computes."""

    def make(sound, spec):
        kernel = sound.make(spec)
        real = getattr(kernel, method)

        def call(*arguments):
            result = real(*arguments)
            edited = arguments[0] if method == "add_to" else result
            fault(edited[-1] if isinstance(edited, tuple) else edited, *arguments)
            return result

        methods = {name: getattr(kernel, name) for name in dir(kernel) if name[0] != "_"}
        if callable(kernel):
            methods["__call__"] = kernel
        methods[method] = call
        return type("Faulty", (), {name: staticmethod(f) for name, f in methods.items()})()

    return checked(**{factory: make})


def nudge(values):
    values *= 1 + 2**-22


def assert_fails_for_its_bits(backend, factory):
    make_each_kernel(backend)
    (verdict,) = backend.failures
    assert verdict.kernel.startswith(factory)
    assert verdict.error < verdict.tolerance / 10
    assert verdict.reason == "a row's bits depend on its batch"


TAKING_ANY_TYPE = [
    ("linear", "__call__"),
    ("linear", "add_to"),
    ("grouped_linear", "__call__"),
    ("mixer", "add_to"),
    ("gated_activation", "__call__"),
    ("attention", "__call__"),
    ("convolution", "__call__"),
]
METHODS = [
    *TAKING_ANY_TYPE,
    ("mixer", "route"),
    ("rms_norm", "__call__"),
    ("soft_cap", "__call__"),
    ("delta_rule", "__call__"),
    ("sampler", "draw"),
    ("sampler", "score"),
]
BATCH_FAULTS = {
    "place": lambda y, *_: nudge(y[6:7]),
    "row-count": lambda y, *_: nudge(y) if len(y) > 6 else None,
}


def shares_blocks(batch):
    firsts = batch.block_tables[batch.first_rows.diff() > 0, 0]
    return len(firsts.unique()) < len(firsts)


STEP_FAULTS = {
    "lone-decode": lambda batch: len(batch.positions) == 1,
    "later-chunk": lambda batch: batch.positions[0] > 0 and len(batch.block_tables) == 1,
    "shared-prefix": shares_blocks,
    "padded": lambda batch: batch.positions[-1] < 0,
}


def test_sound_kernels_pass(backend):
    backend = CheckedBackend(backend)
    make_each_kernel(backend)
    assert [verdict.reason for verdict in backend.verdicts.values()] == [""] * 10


@pytest.mark.parametrize("fault", BATCH_FAULTS.values(), ids=BATCH_FAULTS)
@pytest.mark.parametrize("factory, method", METHODS)
def test_bits_that_depend_on_the_batch_fail(factory, method, fault):
    assert_fails_for_its_bits(with_fault(factory, method, fault), factory)


@pytest.mark.parametrize("is_faulty", STEP_FAULTS.values(), ids=STEP_FAULTS)
def test_attention_whose_bits_depend_on_the_kind_of_step_fails(is_faulty):
    def fault(y, qkv, batch, cache):
        if is_faulty(batch):
            nudge(y)

    assert_fails_for_its_bits(with_fault("attention", "__call__", fault), "attention")


@pytest.mark.parametrize("factory, method", METHODS)
def test_the_same_small_error_in_every_row_passes(factory, method):
    backend = with_fault(factory, method, lambda y, *_: nudge(y))
    make_each_kernel(backend)
    assert backend.fallbacks == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("factory, method", TAKING_ANY_TYPE)
def test_a_fault_in_one_type_of_input_fails(factory, method, dtype):
    def fault(y, *arguments):
        y *= arguments[method == "add_to"].dtype != dtype

    backend = with_fault(factory, method, fault)
    make_each_kernel(backend)
    (verdict,) = backend.failures
    assert verdict.kernel.startswith(factory)
    assert verdict.reason.startswith("error ")


def test_a_reason_is_the_first_line_of_an_exception():
    verdict = Verdict("sampler", torch.inf, 0.1, "CompilationError: at 3:4\n  x = y\n")
    assert verdict.reason == "CompilationError: at 3:4"


def test_a_gpu_tries_every_expert_and_holds_no_second_layer(generator):
    reached, kernels, distinct = set(), [], []

    def grouped_linear(sound, spec):
        assert not any(kernel() for kernel in kernels)
        distinct.append(len({expert.codes.data_ptr() for expert in spec.experts}))
        real = sound.make(spec)

        def kernel(x, choices):
            reached.update(choices.flatten().tolist())
            return real(x, choices)

        kernels.append(weakref.ref(kernel))
        return kernel

    backend = checked(GpuInName("cpu"), grouped_linear=grouped_linear)
    weights = [random_weight(MAIN_FORMATS[0], 32, 16, generator) for _ in range(40)]
    backend.make(GroupedProjection(weights, True, 8))
    assert (backend.fallbacks, reached, distinct) == ([], set(range(40)), [3, 40])


@pytest.mark.parametrize("faulty", ["small", "large", "neither"])
def test_int8_is_checked_with_small_codes_and_with_large(generator, faulty):
    def spoil(weight):
        size = "large" if weight.codes.max() > 128 + 50 else "small"
        return replace(weight, scales=weight.scales * (size != faulty))

    backend = checked(
        linear=lambda sound, projection: sound.make(Projection(spoil(projection.weight))),
        grouped_linear=lambda sound, spec: sound.make(
            replace(spec, experts=list(map(spoil, spec.experts)))
        ),
    )
    weight = quantize(torch.randn(8, 64, generator=generator), "int8")
    backend.make(Projection(weight))
    backend.make(GroupedProjection([weight, weight], False, 2))
    assert len(backend.fallbacks) == (0 if faulty == "neither" else 2)


@pytest.mark.parametrize("seen", [None, 100], ids=["ignored", "cut-short"])
def test_a_window_is_checked_both_short_and_long(seen):
    def attention(sound, spec):
        return sound.make(replace(spec, window=seen and min(spec.window, seen)))

    backend = checked(attention=attention)
    backend.make(attention_spec(2, 1, 16, window=4096))
    assert len(backend.fallbacks) == 1


def test_an_option_that_the_label_omits_is_checked_too():
    """The back end ignores eps, which shows only for the second norm."""
    backend = checked(rms_norm=lambda sound, norm: sound.make(replace(norm, eps=1e-5)))
    for eps in (1e-5, 1e-5, 1.0):
        backend.make(Norm(torch.rand(72), eps))
    assert [verdict.passed for verdict in backend.verdicts.values()] == [True, False]


def test_an_operation_that_a_back_end_lacks_runs_on_its_reference(backend, monkeypatch):
    @dataclass(frozen=True)
    class Negation(KernelSpec):
        def label(self):
            return "negation"

        def reference(self, device, dtype):
            return torch.neg

    monkeypatch.setitem(TRIALS, Negation, lambda spec, trial: trial.backend.make(spec))
    backend = CheckedBackend(backend)
    assert backend.make(Negation()) is torch.neg
    assert backend.failures[0].reason.startswith("NotImplementedError: there is no ")
