"""The causal convolution and the recurrence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from batchmill.kernels.cpu.arrays import Array, as_array, new, untouched
from batchmill.kernels.ops.recurrent import Convolution, Recurrence, RecurrentMetadata


@dataclass(frozen=True)
class CpuRecurrentKernel:
    run: Callable[[tuple[Array, ...]], None]
    outputs: int
    slot_floats: int

    def new_cache(self, slots: int) -> Tensor:
        return untouched(torch.float32, slots, self.slot_floats)

    def __call__(self, x: Tensor, batch: RecurrentMetadata, cache: Tensor) -> Tensor:
        y, _ = new(torch.float32, len(x), self.outputs)
        places = batch.positions, batch.sequence_of_row, batch.first_rows, batch.state_slots
        self.run(tuple(tensor.numpy() for tensor in (x, *places, cache, y)))
        return y


def convolution(native: ModuleType, spec: Convolution) -> CpuRecurrentKernel:
    weights = (as_array(tensor, torch.float32) for tensor in (spec.weight, spec.bias))
    run = partial(native.convolve, *weights, spec.silu)
    return CpuRecurrentKernel(run, spec.inputs, (len(spec.weight) - 1) * spec.inputs)


def recurrence(native: ModuleType, spec: Recurrence) -> CpuRecurrentKernel:
    shape = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, *spec.step_limits
    by_head = (as_array(t, torch.float32) for t in (spec.rates, spec.step_bias, spec.skip))
    run = partial(native.recur, shape, *by_head)
    return CpuRecurrentKernel(run, spec.outputs, native.state_floats(shape))
