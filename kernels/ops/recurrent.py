"""Operations that carry a state of fixed size from token to token.

Prompts and decoding both go one token at a time, with the state in float32, so the bits do not
depend on where a sequence is cut into steps. A step reads one slot of state and writes another, so
it can be run again, and a slot that is kept is a snapshot.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.interface import KernelSpec, labelled

L2_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class RecurrentMetadata:
    """A step's rows and sequences, as in `AttentionMetadata`. A padding row's output is zeros."""

    positions: Tensor  # [T]
    sequence_of_row: Tensor  # [T]
    first_rows: Tensor  # [S + 1]
    # [S, 2]: the slot that a sequence reads, unless it starts at position 0, and the one that it
    # writes. Several may read one slot. None reads a slot that the step writes.
    state_slots: Tensor


class RecurrentKernel(Protocol):
    def new_cache(self, slots: int) -> Tensor:
        """Its first axis is the slot; the rest of its layout is the kernel's own."""

    def __call__(self, x: Tensor, batch: RecurrentMetadata, cache: Tensor) -> Tensor:
        """[T, inputs] -> float32 [T, outputs]."""


@dataclass(frozen=True, eq=False)
class Convolution(KernelSpec[RecurrentKernel]):
    """A causal convolution of each channel on its own. Its state is the last inputs."""

    weight: Tensor  # [taps, channels]; the last tap meets the token itself
    bias: Tensor  # [channels]
    silu: bool

    @property
    def inputs(self) -> int:
        return len(self.bias)

    def label(self) -> str:
        return labelled(f"convolution {len(self.weight)}x{self.inputs}", silu=self.silu)

    def reference(self, device: torch.device, dtype: torch.dtype) -> RecurrentKernel:
        return _ReferenceConvolution(self, device)


@dataclass(frozen=True, eq=False)
class Recurrence(KernelSpec[RecurrentKernel]):
    """Linear attention. Each value head keeps a matrix S of [key_dim, value_dim].

    The input is float32: queries, keys, values, then `a` for each value head, and for the delta
    rule `b` too. Value head i reads key head i // (value_heads / key_heads). For each token:

        step = clamp(softplus(a + step_bias));  S *= exp(-rate * step);  S += k uᵀ;  y = Sᵀ q

    In Mamba2, u = step * v, and skip * v is added to y. In the gated delta rule,
    u = sigmoid(b) * (v - Sᵀ k), where k has length 1 and q has length 1 / sqrt(key_dim).
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # [value_heads]
    step_bias: Tensor  # [value_heads]
    skip: Tensor | None  # [value_heads] for Mamba2; None for the gated delta rule
    step_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def is_delta_rule(self) -> bool:
        return self.skip is None

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def inputs(self) -> int:
        gates = self.value_heads * (2 if self.is_delta_rule else 1)
        return 2 * self.key_heads * self.key_dim + self.outputs + gates

    def label(self) -> str:
        name = "delta_rule" if self.is_delta_rule else "mamba2"
        return f"{name} {self.key_heads}x{self.key_dim}/{self.value_heads}x{self.value_dim}"

    def reference(self, device: torch.device, dtype: torch.dtype) -> RecurrentKernel:
        return _ReferenceRecurrence(self, device)


class _TokenByToken(ABC):
    def __init__(self, state_shape: tuple[int, ...], outputs: int, device: torch.device) -> None:
        self._state_shape = state_shape
        self._outputs = outputs
        self._device = device

    @abstractmethod
    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """A token's output, and the next state."""

    def new_cache(self, slots: int) -> Tensor:
        return torch.empty(slots, *self._state_shape, device=self._device)

    def __call__(self, x: Tensor, batch: RecurrentMetadata, cache: Tensor) -> Tensor:
        y = torch.zeros(len(x), self._outputs, device=x.device)
        edges = batch.first_rows.tolist()
        for first, end, slots in zip(edges, edges[1:], batch.state_slots.tolist(), strict=False):
            if first == end:
                continue
            source, target = cache[slots[0]], cache[slots[1]]
            state = source.clone() if batch.positions[first] else torch.zeros_like(source)
            for row in range(first, end):
                y[row], state = self._step(x[row].float().clone(), state)
            target.copy_(state)
        return y


class _ReferenceConvolution(_TokenByToken):
    def __init__(self, spec: Convolution, device: torch.device) -> None:
        super().__init__((len(spec.weight) - 1, spec.inputs), spec.inputs, device)
        self._weight, self._bias = spec.weight.to(device), spec.bias.to(device)
        self._silu = spec.silu

    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        recent = torch.cat([state, x[None]])
        y = (recent * self._weight).sum(0) + self._bias
        return y / (1 + (-y).exp()) if self._silu else y, recent[1:]


class _ReferenceRecurrence(_TokenByToken):
    def __init__(self, spec: Recurrence, device: torch.device) -> None:
        super().__init__((spec.value_heads, spec.key_dim, spec.value_dim), spec.outputs, device)
        self._spec = spec

    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        spec, heads = self._spec, self._spec.value_heads
        keys = 2 * spec.key_heads * spec.key_dim
        pair = x[:keys].view(2, spec.key_heads, -1, 1)
        query, key = pair.repeat_interleave(heads // spec.key_heads, dim=1)
        value = x[keys : keys + spec.outputs].view(heads, 1, -1)
        gates = x[keys + spec.outputs :].view(-1, heads)
        step = torch.nn.functional.softplus(gates[0] + spec.step_bias.to(x))
        step = step.clamp(*spec.step_limits)
        state = state * (-spec.rates.to(x) * step).exp()[:, None, None]
        if spec.skip is None:
            query, key = _unit(query) * spec.key_dim**-0.5, _unit(key)
            error = value - (state * key).sum(1, keepdim=True)
            update, direct = error * gates[1].sigmoid()[:, None, None], torch.zeros_like(value)
        else:
            update, direct = value * step[:, None, None], value * spec.skip.to(x)[:, None, None]
        state = state + key * update
        return ((state * query).sum(1, keepdim=True) + direct).flatten(), state


def _unit(x: Tensor) -> Tensor:
    squares = (x * x).sum(1, keepdim=True)
    # A sum that overflows would scale the vector to zeros, and hide the fault.
    return x / (squares.where(squares.isfinite(), torch.nan) + L2_EPS).sqrt()
