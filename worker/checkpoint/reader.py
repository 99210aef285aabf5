"""A checkpoint's norms and linear layers by name, whatever their format."""

import math
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from batchmill.kernels.ops.rows import Norm
from batchmill.kernels.quantize import quantize
from batchmill.kernels.weights import Weight
from batchmill.worker.checkpoint.formats import format_for
from batchmill.worker.checkpoint.formats.module import Module
from batchmill.worker.checkpoint.matrix import Matrix
from batchmill.worker.checkpoint.tensors import FLOATS, Tensors
from batchmill.worker.checkpoint.weight_files import local_weight_files
from batchmill.worker.errors import ModelError, unsupported
from batchmill.worker.models.blocks import RmsNorm
from batchmill.worker.models.config import ModelConfig
from batchmill.worker.models.quantization import refuse_quantizing_twice

_WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed", "Qidxs")
SCHEME_BITS = {"int8": 8, "int4": 4, "fp8": 8}
_NOT_NEEDED = re.compile(
    r"rotary_emb\.\w+$|[._](input|output|activation|[qkv]|kv|prob)_(scale|zero_point)$"
    r"|\.(input|output)_global_scale$|_proj\.[kv]_bias$"  # the last is for a quantized KV cache
)


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))


class Checkpoint:
    def __init__(
        self, folder: Path, config: ModelConfig, device: torch.device, scheme: str | None
    ) -> None:
        """`scheme` is that of --quantize."""
        self.folder = folder
        self._config = config
        self._format = format_for(config.quantization)
        refuse_quantizing_twice(config.quantization, scheme)
        self._scheme = scheme
        self.quantization = self._format.name if self._format else scheme
        self.tensors = Tensors(local_weight_files(folder, config), device)
        self._tables: dict[str, Tensor] = {}
        self._device = device
        if adapters := sorted(name for name in self.tensors.unread if ".lora_" in name):
            raise ModelError(
                f"The checkpoint holds a LoRA adapter ({adapters[0]}) among its own weights. Save "
                "the adapter by itself with peft's save_pretrained, or merge it."
            )

    def has(self, module: str) -> bool:
        return any(f"{module}.{suffix}" in self.tensors for suffix in _WEIGHT_SUFFIXES)

    def first_of(self, *modules: str) -> str:
        """Which of a module's names is in use."""
        return next(filter(self.has, modules), modules[0])

    def has_tensor(self, name: str) -> bool:
        return name in self.tensors

    def skip(self, module: str) -> None:
        """The model does not use this module, though a checkpoint may hold it."""
        self.tensors.unread -= {n for n in self.tensors.unread if n.startswith(f"{module}.")}

    def transpose_stack(self, module: str) -> None:
        """Float experts of this family are stored as [experts, inputs, outputs]."""
        if (name := f"{module}.weight") in self.tensors:
            if self.tensors.entry(name).dtype not in FLOATS:
                raise unsupported(f"A quantized stack of transposed experts ({module})")
            self.tensors.transpose(name)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensors.vector(name, size)

    def table(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A float tensor as stored. Layers that ask for the same one share it."""
        if name not in self._tables:
            self._tables[name] = self.tensors.read(name, shape)
        return self._tables[name]

    def norm(self, spec: RmsNorm, parent: str = "") -> Norm:
        weight = torch.ones(spec.size, device=self._device)
        if spec.name is not None:
            weight = self.vector(dotted(parent, spec.name, spec.tensor), spec.size) + spec.offset
        return Norm(weight * spec.factor, spec.eps)

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | Tensor | None = None,
        columns: range | None = None,
        after: Norm | None = None,
    ) -> Matrix:
        """Part of a decoder layer's matrix, quantized if --quantize says so."""
        return _quantized(self.stored(name, shape, rows, columns), self._scheme, after)

    def stored(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range | Tensor | None = None,
        columns: range | None = None,
    ) -> Matrix:
        """Part of a matrix, with the checkpoint's values. The bias goes with the first column."""
        if isinstance(rows, Tensor):
            first = int(rows.min())
            run = self.stored(name, shape, range(first, int(rows.max()) + 1), columns)
            bias = None if run.bias is None else run.bias[rows - first]
            return Matrix(run.weight.take_rows(rows - first), bias)
        rows, columns = rows or range(shape[0]), columns or range(shape[1])
        module = Module(self.tensors, name, *shape, rows, columns)
        matrix = self._format.read(module) if self._format else None
        if matrix is None:
            if not module.has("weight") and self.has(name):
                raise ModelError(
                    f"{name} is quantized in a way that config.json's quantization_config does "
                    "not describe."
                )
            matrix = Matrix(Weight.dense(module.read_weight(FLOATS, columns)))
        if module.has("bias"):
            bias = self.tensors.values(f"{name}.bias", module.outputs, rows)
            if columns.start == 0 and bias.any():  # AutoGPTQ gives every layer one, of zeros
                return replace(matrix, bias=bias)
        return matrix

    def as_head(self, matrix: Matrix) -> Matrix:
        """With any --quantize, the head is int8: FP8 has too few digits for logits."""
        return _quantized(matrix, "int8" if self._scheme else None)

    def layer_bytes(self) -> int:
        """The least that the decoder layers will take in memory."""
        entries = map(self.tensors.entry, self._unread_in_layers())
        bits = SCHEME_BITS.get(self._scheme or "")
        return sum(math.prod(e.shape) * (bits or 8 * e.dtype.itemsize) for e in entries) // 8

    def check_all_used(self) -> None:
        """A tensor that a layer holds and nothing read means an architecture we do not compute."""
        if unread := self._unread_in_layers():
            raise ModelError(
                f"Tensor {min(unread)} is no part of a {self._config.family} model as config.json "
                "describes it, and answers that ignored it could be wrong."
            )

    def _unread_in_layers(self) -> list[str]:
        layers = tuple(f"{layer}." for layer in self._config.network.layers)
        in_layers = (name for name in self.tensors.unread if name.startswith(layers))
        return [name for name in in_layers if not _NOT_NEEDED.search(name)]


def _quantized(matrix: Matrix, scheme: str | None, after: Norm | None = None) -> Matrix:
    """The norm that a matrix comes `after` tells which of its inputs matter most."""
    if scheme is None:
        return matrix
    weight = quantize(matrix.weight.codes, scheme, after.weight if after else None)
    return replace(matrix, weight=weight)
