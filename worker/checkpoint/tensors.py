"""A checkpoint's tensors by name, each checked as it is read."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from batchmill.worker.checkpoint.containers import Container, Entry, Transposed, open_container
from batchmill.worker.errors import ModelError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32, torch.uint32)
INDICES = (torch.int32, torch.int64)

# Families name their tensors as a text-only model does, and as if each belonged to a module.
_RENAMES = (
    (re.compile(r"^(model(?:\.language_model)+|language_model\.model|backbone)\."), "model."),
    (re.compile(r"^(?=(embed_tokens|layers|norm)\.)"), "model."),  # a model saved without a head
    (re.compile(r"^language_model\.lm_head\."), "lm_head."),
    (re.compile(r"^(bert|roberta)\."), ""),
    (re.compile(r"(?<=\.LayerNorm\.)gamma$"), "weight"),  # the first BERTs came from TensorFlow
    (re.compile(r"(?<=\.LayerNorm\.)beta$"), "bias"),
    # transformers 5 stacks experts as bare parameters.
    (re.compile(r"(\.experts\.(?:gate_up|up|down)_proj)_bias$"), r"\1.bias"),
    (re.compile(r"(\.experts\.(?:gate_up|down)_proj)_blocks$"), r"\1.weight_packed"),  # gpt-oss
    (re.compile(r"(\.experts\.(?:gate_up|down)_proj)_scales$"), r"\1.weight_scale"),
    (re.compile(r"(\.experts\.(?:gate_up|up|down)_proj)(_scale|_scale_inv)?$"), r"\1.weight\2"),
)


def plain_name(stored: str) -> str:
    for pattern, replacement in _RENAMES:
        stored = pattern.sub(replacement, stored)
    return stored


class Tensors:
    def __init__(
        self, paths: Iterable[Path], device: torch.device, rename: Callable[[str], str] = plain_name
    ) -> None:
        self._device = device
        self._places: dict[str, tuple[Container, str]] = {}
        for container in map(open_container, paths):
            for stored in container.entries:
                self._places[rename(stored)] = container, stored
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def entry(self, name: str) -> Entry:
        if name not in self._places:
            raise ModelError(f"The checkpoint has no tensor {name}.")
        container, stored = self._places[name]
        return container.entries[stored]

    def read(
        self,
        name: str,
        grid: tuple[int, int] | None = None,
        dtypes: tuple[torch.dtype, ...] | None = FLOATS,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        """All or part of a tensor as a matrix (see `Entry.grid`), on the device."""
        entry = self.entry(name)
        container, stored = self._places[name]
        if dtypes and entry.dtype not in dtypes:
            expected = " or ".join(map(_type_name, dtypes))
            raise ModelError(
                f"Tensor {stored} is {_type_name(entry.dtype)}, where config.json implies "
                f"{expected}: this layout is not supported."
            )
        if 0 in entry.grid or (grid and entry.grid != grid):
            raise self.misshapen(name, f"{grid[0]} x {grid[1]} values" if grid else "some values")
        height, width = entry.grid
        part = container.read(stored, rows or range(height), columns or range(width))
        part = part.to(self._device)
        if not _finite(part):
            raise ModelError(
                f"Tensor {stored} holds NaN or infinity, so the checkpoint is broken. "
                "Download or quantize it again."
            )
        self.unread.discard(name)
        return part

    def vector(self, name: str, size: int) -> Tensor:
        """float32 [size]."""
        return self.read(name, (1, size))[0].float()

    def values(self, name: str, size: int, wanted: range) -> Tensor:
        """Some of a tensor's `size` values, as float32. A stack's are read a row at a time."""
        height, width = self.entry(name).grid
        if height * width != size:
            raise self.misshapen(name, f"{size} values")
        rows = range(wanted.start // width, -(-wanted.stop // width))
        first = wanted.start % width
        return self.read(name, rows=rows).flatten()[first : first + len(wanted)].float().clone()

    def place(self, name: str) -> tuple[Container, str]:
        """What holds a tensor, and under which name."""
        return self._places[name]

    def put(self, name: str, container: Container, stored: str) -> None:
        """From now on, read a tensor from there."""
        self._places[name] = container, stored
        self.unread.add(name)

    def transpose(self, name: str) -> None:
        """From now on, read a stack of matrices as if each were transposed."""
        container, stored = self._places[name]
        if len(self.entry(name).shape) != 3:
            raise self.misshapen(name, "a stack of matrices")
        self._places[name] = Transposed(container, stored), stored

    def misshapen(self, name: str, expected: str) -> ModelError:
        return ModelError(
            f"Tensor {self._places[name][1]} has shape {list(self.entry(name).shape)}, where "
            f"config.json implies {expected}."
        )


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _finite(tensor: Tensor) -> bool:
    """Found from the extremes, so that no mask of the tensor's size is needed."""
    if tensor.dtype == torch.float8_e4m3fn:  # its NaNs are 0x7F and 0xFF
        return bool(tensor.view(torch.int8).max() < 0x7F and tensor.view(torch.uint8).max() < 0xFF)
    if not tensor.is_floating_point():
        return True
    extremes = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
    return all(map(math.isfinite, extremes))
