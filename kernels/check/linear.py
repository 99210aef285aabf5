"""The trials of matrix products."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batchmill.kernels.check.comparison import Run
from batchmill.kernels.check.trial import EXAMPLE_WIDTH, SAMPLE_ROWS, Trial, trial_of, within_reach
from batchmill.kernels.fp8 import fits_fp8, has_fp8
from batchmill.kernels.ops.linear import GroupedLinear, GroupedProjection, Linear, Projection
from batchmill.kernels.ops.rows import Norm
from batchmill.kernels.samples import random_weight
from batchmill.kernels.weights import Encoding, Format, Weight

_SAMPLE_OUTPUTS = 37
_SAMPLE_EXPERTS = 3
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_INTEGERS = (Encoding.INT, Encoding.FP4, Encoding.E8P)

# On a CPU, the width matters only past the last whole panel of 64, and the experts' number and
# slots select no code.
_CPU_OUTPUTS = 256
_CPU_SLOTS = 2

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_DENSE = [Format(Encoding.FLOAT, 8 * dtype.itemsize, dtype, None, 0, False) for dtype in _FLOATS]
_QUANTIZED_AT_LOAD = (
    Format(Encoding.INT, 8, None, None, 128, False, rotation=EXAMPLE_WIDTH),
    Format(Encoding.INT, 4, None, 16, None, False, two_level=True),
    Format(Encoding.INT, 4, None, 32, None, False),
    Format(Encoding.FP8, 8, None, None, 0, False),
)
_EXAMPLE_FORMATS = (
    *_DENSE,
    *_QUANTIZED_AT_LOAD,
    Format(Encoding.INT, 8, None, None, 128, False),
    Format(Encoding.INT, 8, None, 128, None, False),
    Format(Encoding.INT, 4, None, 128, None, True),
    Format(Encoding.INT, 3, None, 128, None, False),
    Format(Encoding.INT, 2, None, 64, None, False),
    Format(Encoding.FP8, 8, None, 128, 0, False),
    Format(Encoding.FP4, 4, None, 16, 0, False),
    Format(Encoding.FP4, 4, None, 32, 0, False),
    Format(Encoding.E8P, 2, None, None, 0, False),
)
_FUSED_FORMATS = (_DENSE[0], *_QUANTIZED_AT_LOAD)


def _example_weights(formats: Sequence[Format]) -> Iterator[Weight]:
    generator = torch.Generator().manual_seed(0)
    return (random_weight(form, EXAMPLE_WIDTH, EXAMPLE_WIDTH, generator) for form in formats)


def _example_projections() -> Iterator[Projection]:
    yield from map(Projection, _example_weights(_EXAMPLE_FORMATS))
    bias, norm = torch.zeros(EXAMPLE_WIDTH), Norm(torch.ones(EXAMPLE_WIDTH), 1e-5)
    for weight in _example_weights(_FUSED_FORMATS):
        yield Projection(weight, bias, norm, gated=True)
    for weight in _example_weights(_DENSE[:1]):
        yield Projection(weight, bias, gelu=True)


def _example_experts() -> Iterator[GroupedProjection]:
    return (GroupedProjection([w, w], True, 2) for w in _example_weights(_FUSED_FORMATS))


@trial_of(Projection, _example_projections)
def linear(like: Projection, trial: Trial) -> None:
    if not like.full_precision:
        trial.allow_rounding(to_int8=like.weight.encoding in _INTEGERS)
    like = replace(like, activation=within_reach(like.activation))
    for shrinkage in _shrinkages(like.weight, trial):
        _linear(like, shrinkage, trial)


def _linear(like: Projection, shrinkage: int, trial: Trial) -> None:
    outputs = _output_pattern(like.weight, like.gated, trial)
    small = _sample_weight(like.weight, like.gated, shrinkage, trial)
    bias = None if like.bias is None else trial.normal(small.outputs)
    sample = replace(like, weight=small, bias=bias, norm=like.norm and trial.norm(small.inputs))
    full_bias = None if bias is None else bias[outputs]
    kernel = trial.backend.make(replace(sample, weight=small.take_rows(outputs), bias=full_bias))
    adds = not (like.norm or like.gated or like.gelu)  # as the projections onto the residual do
    columns = outputs[: len(outputs) // (2 if like.gated else 1)]

    def expected(x: Tensor) -> list[Tensor]:
        return [trial.reference.make(sample)(x)[:, columns]] * (2 if adds else 1)

    def run(x: Tensor, rows: Tensor) -> Run:
        product = kernel(x[rows])
        return Run(rows, [product, _added(kernel, x[rows], len(columns))] if adds else [product])

    shape = SAMPLE_ROWS, small.inputs
    only_float32 = like.norm is not None or like.full_precision
    for x in [trial.normal(*shape)] if only_float32 else trial.activations(*shape):
        x = _within_fp8(x, small, sample.norm, trial)
        trial.comparison.add(map(partial(run, x), trial.row_patterns()), partial(expected, x))


def _added(kernel: Linear, x: Tensor, width: int) -> Tensor:
    """The product, as recovered from a residual stream to which it was added."""
    residual = torch.ones(len(x), width, device=x.device)
    kernel.add_to(residual, x, 0.5)
    return 2 * (residual - 1)


@trial_of(GroupedProjection, _example_experts)
def grouped_linear(like: GroupedProjection, trial: Trial) -> None:
    trial.allow_rounding(to_int8=like.experts[0].encoding in _INTEGERS)
    if trial.backend.device.type == "cpu":
        slots = min(like.slots, _CPU_SLOTS)
        like = replace(like, experts=like.experts[:_SAMPLE_EXPERTS], slots=slots)
    like = replace(like, activation=within_reach(like.activation))
    for shrinkage in _shrinkages(like.experts[0], trial):
        _grouped_linear(like, shrinkage, trial)


def _grouped_linear(like: GroupedProjection, shrinkage: int, trial: Trial) -> None:
    first, experts, gated, slots = like.experts[0], len(like.experts), like.gated, like.slots
    outputs = _output_pattern(first, gated, trial)
    distinct = min(experts, _SAMPLE_EXPERTS)
    smalls = [_sample_weight(first, gated, shrinkage, trial) for _ in range(distinct)]
    biases = None if like.biases is None else trial.normal(distinct, smalls[0].outputs)
    sample = replace(like, experts=smalls, biases=biases)
    kernel = _repeated_experts(sample, experts, outputs, trial)
    columns = outputs[: len(outputs) // (2 if gated else 1)]
    choices = torch.randint(distinct, (SAMPLE_ROWS, slots), generator=trial.generator)
    choices = choices.to(trial.backend.device, torch.int32)

    def expected(x: Tensor) -> list[Tensor]:
        y = trial.reference.make(sample)(x.flatten(0, 1), choices)
        return [y[:, columns].view(SAMPLE_ROWS, -1)]

    def run(x: Tensor, rows: Tensor) -> Run:
        chosen = _any_copy(choices[rows], distinct, experts, trial)
        return Run(rows, [kernel(x[rows].flatten(0, 1), chosen).reshape(len(rows), -1)])

    for rows_a_token in [1] if gated else sorted({1, slots}):
        for x in trial.activations(SAMPLE_ROWS, rows_a_token, first.inputs):
            x = _within_fp8(x, first, None, trial)
            trial.comparison.add(map(partial(run, x), trial.row_patterns()), partial(expected, x))


def _repeated_experts(
    sample: GroupedProjection, count: int, outputs: Tensor, trial: Trial
) -> GroupedLinear:
    """Only the kernel holds every expert, in memory that the model's own kernel takes next."""
    fulls = [small.take_rows(outputs) for small in sample.experts]
    copied = [expert % len(fulls) for expert in range(count)]
    biases = None if sample.biases is None else sample.biases[:, outputs][copied]
    return trial.backend.make(replace(sample, experts=[fulls[i] for i in copied], biases=biases))


def _any_copy(choices: Tensor, distinct: int, experts: int, trial: Trial) -> Tensor:
    """For each choice among the first `distinct` experts, a random expert with the same matrix."""
    copies = (experts - choices + distinct - 1) // distinct
    picks = torch.randint(1 << 30, choices.shape, generator=trial.generator).to(choices)
    return choices + distinct * (picks % copies)


def _within_fp8(x: Tensor, weight: Weight, norm: Norm | None, trial: Trial) -> Tensor:
    """Where rows are rounded to e4m3, nearby ones that it holds exactly once they are normed.

    e4m3 moves other inputs by up to 1/16. After a gate, only a tolerance so wide that it hides
    faults would then pass every sound kernel.
    """
    backend = trial.backend
    if backend.dtype == torch.float32 or not (has_fp8(backend.isa) and fits_fp8(weight.format)):
        return x
    gains = 1.0 if norm is None else norm.weight
    normed = x.float() * gains
    codes = (normed * (_FP8_MAX / normed.abs().amax(-1, keepdim=True))).to(torch.float8_e4m3fn)
    return (codes.float() / 128 / gains).to(x.dtype)  # near unit size, and still exact


def _shrinkages(like: Weight, trial: Trial) -> tuple[int, ...]:
    """What to divide the weights' range by: AVX2 takes one branch for large bytes, and another
    for small ones, such as those of --quantize."""
    is_bytes = like.encoding is Encoding.INT and (like.bits == 8 or like.row_scales is not None)
    return (1, 4) if is_bytes and trial.backend.isa == "avx2" else (1,)


def _sample_weight(like: Weight, gated: bool, shrinkage: int, trial: Trial) -> Weight:
    """A small weight on the device, so that the full-size one never crosses the bus."""
    outputs = (2 if gated else 1) * _SAMPLE_OUTPUTS
    weight = random_weight(like.format, outputs, like.inputs, trial.generator)
    weight = _shrunk(weight, shrinkage) if shrinkage > 1 else weight
    tables = weight.row_tables.items()
    return weight.with_tables({name: table.to(trial.backend.device) for name, table in tables})


def _output_pattern(like: Weight, gated: bool, trial: Trial) -> Tensor:
    """For each row of a full-size weight, the sample's row that it repeats."""
    halves = 2 if gated else 1
    width = like.outputs // halves
    if trial.backend.device.type == "cpu":
        width = _CPU_OUTPUTS + width % 64
    pattern = trial.repeats(width, _SAMPLE_OUTPUTS)
    return torch.cat([pattern + half * _SAMPLE_OUTPUTS for half in range(halves)])


def _shrunk(weight: Weight, divisor: int) -> Weight:
    if weight.row_scales is None or weight.scales is None:
        return replace(weight, codes=weight.codes // divisor + (128 - 128 // divisor))
    multipliers = (weight.scales / weight.row_scales).round()
    return replace(weight, scales=(multipliers / divisor).ceil() * weight.row_scales)
