"""What only the C kernels promise: checked arguments, and the same bits on any thread count."""

import pytest
import torch

from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.ops.attention import AttentionMetadata, AttentionSpec
from batchmill.kernels.ops.linear import GroupedProjection, Projection
from batchmill.kernels.ops.recurrent import Convolution, RecurrentMetadata
from batchmill.kernels.ops.sampler import LogitEdits, SamplerSpec
from batchmill.kernels.quantize import quantize
from batchmill.kernels.weights import Encoding, Weight
from testkit.emulation import emulated_backend
from testkit.kernels import assert_same_bits

cpu = pytest.importorskip("batchmill.kernels.cpu", reason="the C kernels are not built")


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def native():
    return cpu.CpuBackend(torch.bfloat16)


def test_the_variable_sets_the_highest_instruction_set(monkeypatch):
    for isa in cpu.supported_isas():
        monkeypatch.setenv("BATCHMILL_CPU_ISA", isa)
        assert cpu.CpuBackend(torch.float32).isa == isa
    monkeypatch.setenv("BATCHMILL_CPU_ISA", "avx512bf16")
    assert cpu.CpuBackend(torch.float32).isa == cpu.supported_isas()[-1]
    monkeypatch.setenv("BATCHMILL_CPU_ISA", "sse9")
    with pytest.raises(UnusableDevice, match="sse9"):
        cpu.CpuBackend(torch.float32)


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (torch.zeros(2, 63), "width 63, not 64"),
        (torch.zeros(64), "1 dimensions"),
        (torch.zeros(2, 64, dtype=torch.float16), "must hold aligned 'f'"),
        (torch.zeros(64, 2).T, "contiguous"),
    ],
)
def test_a_product_refuses_a_wrong_input(native, x, complaint):
    linear = native.make(Projection(Weight.dense(torch.ones(8, 64))))
    with pytest.raises((TypeError, ValueError), match=complaint):
        linear(x)


def test_a_product_refuses_a_residual_of_other_rows(native):
    linear = native.make(Projection(Weight.dense(torch.ones(8, 64))))
    with pytest.raises(ValueError, match="do not match"):
        linear.add_to(torch.zeros(4, 8), torch.zeros(2, 64))


@pytest.mark.parametrize("outside", [-1, 2])
def test_ids_outside_their_tables_are_refused(native, outside):
    experts = native.make(
        GroupedProjection([Weight.dense(torch.ones(8, 64))] * 2, gated=False, slots=1)
    )
    with pytest.raises(ValueError, match="no such expert"):
        experts(torch.zeros(1, 64), int32([[outside]]))
    with pytest.raises(ValueError, match="target has no logit"):
        native.make(SamplerSpec(2, 2)).score(torch.zeros(1, 2), int32([outside]), 0)
    codes = torch.zeros(1, 2, dtype=torch.uint8)
    reordered = Weight(Encoding.INT, 8, 2, codes, torch.ones(1, 1), order=int32([0, outside]))
    with pytest.raises(ValueError, match="input that is not there"):
        native.make(Projection(reordered))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"ids": int32([0, 40])}, "entry has no logit"),
        ({"start": int32([1])}, "outside the table"),
        ({"biases": int32([-1])}, "outside the table"),
        ({"allowed": int32([1])}, "no such mask"),
        ({"asides": int32([-2])}, "no such mask"),
        ({"masks": int32([[0]])}, "narrower than the logits"),
    ],
)
def test_edits_outside_their_tables_are_refused(native, change, complaint):
    zero, one, masks = int32([0]), int32([1]), int32([[0, 0]])
    edits = LogitEdits(int32([0, 1]), torch.ones(2), masks, zero, one, one, one.float(), zero, zero)
    with pytest.raises(ValueError, match=complaint):
        native.make(SamplerSpec(40, 40)).edit(torch.zeros(1, 40), edits._replace(**change))


def test_more_tokens_than_logits_are_refused(native):
    with pytest.raises(ValueError, match="more tokens than logits"):
        native.make(SamplerSpec(9, 8)).best(torch.zeros(1, 8))


@pytest.mark.parametrize(
    ("position", "sequence", "table", "complaint"),
    [
        (40, 0, [0, 2], "outside the cache"),
        (40, 0, [-1, 1], "outside the cache"),
        (40, 0, [0], "beyond its block table"),
        (50, 0, [0, 1], "beyond the rotary table"),
        (40, 1, [0, 1], "names no sequence"),
    ],
)
def test_attention_refuses_places_that_are_not_there(native, position, sequence, table, complaint):
    attention = native.make(AttentionSpec(2, 1, 8, 1.0, torch.ones(50, 8)))
    batch = AttentionMetadata(int32([position]), int32([sequence]), int32([0, 1]), int32([table]))
    with pytest.raises(ValueError, match=complaint):
        attention(torch.zeros(1, 32), batch, attention.new_cache(2))


@pytest.mark.parametrize(
    ("first_rows", "slots", "complaint"),
    [
        ([0, 1], [0, 2], "outside the cache"),
        ([0, 1], [1, 1], "writes the slot that it reads"),
        ([0, 2], [0, 1], "rows that are not there"),
        ([1, 1], [0, 1], "outside its sequence"),
    ],
)
def test_a_recurrent_kernel_refuses_places_that_are_not_there(native, first_rows, slots, complaint):
    convolve = native.make(Convolution(torch.ones(3, 8), torch.ones(8), silu=False))
    batch = RecurrentMetadata(int32([5]), int32([0]), int32(first_rows), int32([slots]))
    with pytest.raises(ValueError, match=complaint):
        convolve(torch.zeros(1, 8), batch, convolve.new_cache(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_number_of_threads_gives_the_same_bits(dtype, generator):
    weight = quantize(torch.randn(160, 1100, generator=generator), "int8")
    x = torch.randn(400, 1100, generator=generator)
    spec = AttentionSpec(3, 1, 32, 0.01, torch.randn(400, 32, generator=generator))
    batch = AttentionMetadata(
        int32(range(400)), int32([0] * 400), int32([0, 400]), int32([list(range(13))])
    )

    def run(threads):
        backend = cpu.CpuBackend(dtype, threads)
        attention = backend.make(spec)
        return attention(backend.make(Projection(weight))(x), batch, attention.new_cache(13))

    alone = run(1)
    for threads in 2, 7, 3:
        assert_same_bits(run(threads), alone)


def test_the_emulation_of_avx512_gives_the_real_instructions_bits(generator):
    """So that a machine without them tests the same kernels."""
    if "avx512bf16" not in cpu.supported_isas():
        pytest.skip("this processor lacks AVX-512 with bfloat16")
    matrix, x = (torch.randn(rows, 1152, generator=generator) for rows in (160, 50))
    real, emulated = cpu.CpuBackend(torch.bfloat16), emulated_backend(torch.bfloat16)
    dense = Weight.dense(matrix), Weight.dense(matrix.half())
    for weight in *dense, quantize(matrix, "int8"), quantize(matrix, "int4"):
        assert_same_bits(*(backend.make(Projection(weight))(x) for backend in (emulated, real)))
