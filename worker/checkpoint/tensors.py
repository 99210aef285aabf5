"""A checkpoint's tensors by name, each checked as it is read."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from batchmill.worker.checkpoint.containers import Container, Entry, open_container
from batchmill.worker.errors import ModelError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32, torch.uint32)
INDICES = (torch.int32, torch.int64)

# transformers 5 stacks experts as bare parameters. They are given the names a module's would have.
_STACKED_EXPERTS = re.compile(r"(\.experts\.(?:gate_up|down)_proj)(_scale|_scale_inv)?$")


class Tensors:
    def __init__(self, paths: Iterable[Path], device: torch.device) -> None:
        self._device = device
        self._places: dict[str, tuple[Container, str]] = {}
        for container in map(open_container, paths):
            for stored in container.entries:
                self._places[_STACKED_EXPERTS.sub(r"\1.weight\2", stored)] = container, stored
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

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
