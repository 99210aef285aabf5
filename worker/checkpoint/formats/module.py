"""What a format is asked to read, and the steps that all formats share."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batchmill.kernels.weights import Encoding, Weight
from batchmill.worker.checkpoint.containers import Entry
from batchmill.worker.checkpoint.matrix import Matrix, span, take_codes, take_groups
from batchmill.worker.checkpoint.tensors import FLOATS, INDICES, Tensors
from batchmill.worker.errors import ModelError, unsupported
from batchmill.worker.models.quantization.layouts import Rule


@dataclass(frozen=True)
class Module:
    """A linear layer with N `outputs` and K `inputs`, of which `rows` and `columns` are wanted."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int
    rows: range
    columns: range

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def entry(self, suffix: str) -> Entry:
        return self.tensors.entry(f"{self.name}.{suffix}")

    def grid(self, suffix: str) -> tuple[int, int]:
        return self.entry(suffix).grid

    def matrices(self, suffix: str) -> int:
        """How many a tensor stacks."""
        return math.prod(self.entry(suffix).shape[:-2])

    def stored_name(self, suffix: str) -> str:
        return self.tensors.stored_name(f"{self.name}.{suffix}")

    def read(
        self,
        suffix: str,
        grid: tuple[int, int] | None = None,
        dtypes: tuple[torch.dtype, ...] | None = FLOATS,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        return self.tensors.read(f"{self.name}.{suffix}", grid, dtypes, rows, columns)

    def read_weight(self, dtypes: tuple[torch.dtype, ...], columns: range) -> Tensor:
        """The wanted rows of an unpacked [N, K] `weight`."""
        return self.read("weight", (self.outputs, self.inputs), dtypes, self.rows, columns)

    def packed_bits(self, suffix: str, words: int, allowed: Iterable[int]) -> int:
        """How wide the codes are, if `words` hold the K of one output. Layers may differ."""
        for bits in allowed:
            if word_count(self.inputs, bits) == words:
                return bits
        widths = ", ".join(map(str, sorted(set(allowed))))
        raise self.misshapen(suffix, f"{self.inputs} inputs packed at {widths} bits")

    def block_size(self, suffix: str, size: int, blocks: int, rules: Iterable[Rule]) -> int:
        """How many of `size` values share a scale, given the number of scales.

        The tensors come before the rules, whose patterns may use other names than the file does.
        """
        fitting = [rule for rule in rules if rule.size > 0 and -(-size // rule.size) == blocks]
        if blocks in (1, size) or (blocks and not fitting and size % blocks == 0):
            return size // blocks
        if len({rule.size for rule in fitting}) == 1:
            return fitting[0].size
        names = self.stored_name(suffix).rpartition(".")[0], self.name
        for rule in fitting:
            with suppress(re.error):
                if any(re.match(rule.pattern, name) for name in names):
                    return rule.size
        raise self.misshapen(suffix, f"groups of the stated size among {size} values")

    def misshapen(self, suffix: str, expected: str) -> ModelError:
        return self.tensors.misshapen(f"{self.name}.{suffix}", expected)


class Format(Protocol):
    """Made from a `Layout`."""

    name: str  # for provenance

    def read(self, module: Module) -> Matrix | None:
        """The wanted part, without its bias; None if this module was left in floating point."""


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


class Groups:
    """How a layer's inputs fall into groups, and so which of its codes must be read."""

    def __init__(self, module: Module, size: int, order: Tensor | None = None) -> None:
        self._module = module
        self._size = size
        self._order = order
        self.count = -(-module.inputs // size)
        wanted = module.columns if order is None else range(module.inputs)
        # 32 codes fill a whole number of words at any width.
        self.columns = range(
            wanted.start // 32 * 32, min(-(-wanted.stop // 32) * 32, module.inputs)
        )

    @staticmethod
    def from_index(module: Module, suffix: str) -> "Groups | None":
        """From a tensor that gives each input's group, if there is one."""
        if not module.has(suffix):
            return None
        index = module.read(suffix, (1, module.inputs), INDICES)[0].long()
        if (index == -1).any():  # never filled in
            return None
        in_order, order = index.sort(stable=True)
        size = max(1, int((index == 0).sum()))
        if not torch.equal(in_order, torch.arange(module.inputs, device=index.device) // size):
            raise unsupported(f"Tensor {module.name}.{suffix}, with its groups of unequal size,")
        return Groups(module, size, None if torch.equal(index, in_order) else order)

    def words(self, bits: int) -> range:
        return range(self.columns.start * bits // 32, word_count(self.columns.stop, bits))

    def matrix(
        self, encoding: Encoding, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | int = 0
    ) -> Matrix:
        """All hold the wanted rows: `codes` as packed bytes of `self.columns`, in the order of
        the inputs; `scales` and `zeros` with a column for each of the layer's groups."""
        wanted = self._module.columns
        order = None if self._order is None else self._order[span(wanted)]
        if order is not None:
            codes = take_codes(codes, bits, order)
        elif wanted != self.columns or len(wanted) % 32:
            run = torch.arange(wanted.start, wanted.stop, device=codes.device)
            codes = take_codes(codes, bits, run - self.columns.start)
        scales, size = take_groups(scales, self._size, wanted)
        if isinstance(zeros, Tensor):
            least, most = map(int, zeros.aminmax())
            symmetric = least == most == 1 << (bits - 1)
            zeros = least if symmetric else take_groups(zeros, self._size, wanted)[0].contiguous()
        whole = len(wanted) == self._module.inputs
        group_size = size if size < len(wanted) else None
        own_order = order.int() if whole and order is not None else None
        codes, scales = codes.contiguous(), scales.contiguous()
        weight = Weight(encoding, bits, len(wanted), codes, scales, zeros, group_size, own_order)
        return Matrix(weight, scattered_inputs=None if whole else order)
