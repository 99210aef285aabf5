"""Finds experts in a checkpoint by the names that they had in transformers.

transformers 5 stacks a layer's experts as it loads them, and renames some modules. An adapter has
those names, while its base may hold each expert by itself under the older ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

from batchmill.worker.checkpoint.reader import dotted
from batchmill.worker.checkpoint.tensors import Tensors
from batchmill.worker.models.blocks import Decoder, Experts

_ALL = slice(None)


class Part(NamedTuple):
    """A tensor of the base, which holds these `rows` of each matrix from `expert` on."""

    name: str
    expert: int
    rows: slice


class Stack(NamedTuple):
    parameter: str  # its name in transformers
    parts: list[Part]


class ExpertNames:
    def __init__(self, decoder: Decoder, base: Tensors) -> None:
        self._base = base
        self._experts = {
            layer: block
            for layer, residuals in decoder.layers.items()
            for residual in residuals
            for block in residual.blocks()
            if isinstance(block, Experts)
        }

    def spellings(self, name: str) -> Iterator[str]:
        """The names that a tensor may have in the base. Only a router's differ."""
        yield name
        for layer, spec in self._experts.items():
            if name.startswith(f"{layer}."):
                routers = [
                    dotted(p, r, "weight") for p in _parents(layer, spec) for r in spec.routers
                ]
                yield from routers if name in routers else ()

    def stack_at(self, module: str) -> tuple[str, Experts] | None:
        """The layer and its experts, if `module` is the one that holds their stacks."""
        for layer, spec in self._experts.items() if module.endswith(".experts") else ():
            if module.removesuffix(".experts") in _parents(layer, spec):
                return layer, spec
        return None

    def stack_of_size(self, layer: str, spec: Experts, outputs: int, inputs: int) -> Stack | None:
        """None unless just one of the layer's two stacks has matrices of that size."""
        hidden, inner = spec.expert.hidden_size, spec.expert.intermediate_size
        up = "gate_up_proj" if spec.expert.activation else "up_proj"
        sizes = [(2 * inner if spec.expert.activation else inner, hidden), (hidden, inner)]
        if sizes.count((outputs, inputs)) != 1:
            return None
        is_down = sizes.index((outputs, inputs))
        for parent in _parents(layer, spec):
            for parts in _layouts(parent, spec, bool(is_down)):
                if parts[0].name in self._base:
                    return Stack("down_proj" if is_down else up, parts)
        return None


def _parents(layer: str, spec: Experts) -> list[str]:
    return [dotted(layer, name) for name in spec.names]


def _layouts(parent: str, spec: Experts, is_down: bool) -> Iterator[list[Part]]:
    """The ways in which a checkpoint may hold one stack."""
    for names in spec.stacked:
        yield [Part(f"{parent}.{names[is_down]}.weight", 0, _ALL)]
    inner = spec.expert.intermediate_size
    for *ups, down in spec.expert.projections:
        halves = [(up, slice(n * inner, (n + 1) * inner)) for n, up in enumerate(ups)]
        yield [
            Part(f"{parent}.{spec.expert.name}.{expert}.{name}.weight", expert, rows)
            for expert in range(spec.count)
            for name, rows in ([(down, _ALL)] if is_down else halves)
        ]
