"""The two kinds of weight file. Both read a part of a tensor into memory of its own.

Nothing stays mapped: mapped pages would count towards the peak memory, and would change under a
running model if the file were overwritten.
"""

import json
import math
import os
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from batchmill.worker.errors import ModelError

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, int]:
        """The tensor as a matrix: its last axis across, and all the others down."""
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])


class Container(Protocol):
    entries: dict[str, Entry]

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        """A rectangle of the tensor's `grid`."""


def open_container(path: Path) -> Container:
    return Safetensors(path) if path.suffix == ".safetensors" else Pickled(path)


class Transposed:
    """One stack of matrices, each read as its transpose. A read lies within one of them."""

    def __init__(self, container: Container, name: str) -> None:
        self._container = container
        dtype, (count, height, width) = container.entries[name]
        self.entries = {name: Entry(dtype, (count, width, height))}

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        _, height, width = self.entries[name].shape
        matrix, first = divmod(rows.start, height)
        stored_rows = range(matrix * width + columns.start, matrix * width + columns.stop)
        whole = self._container.read(name, stored_rows, range(height))
        return whole[:, first : first + len(rows)].T.contiguous()


def _damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path.name} is damaged or cut short: {fault}. Copy the model again.")


class Safetensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, Entry] = {}
        self._offsets: dict[str, int] = {}
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise ModelError(f"{path.name} is a Git LFS pointer. Run `git lfs pull` there.")
            length, size = int.from_bytes(prefix, "little"), os.fstat(file.fileno()).st_size
            if length > min(size, MAX_HEADER_BYTES):
                raise _damaged(path, "it has no safetensors header")
            try:
                for name, entry in json.loads(file.read(length)).items():
                    if name != "__metadata__":
                        self._add(name, 8 + length, size, **entry)
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise _damaged(path, "its header cannot be read") from error

    def _add(
        self, name: str, start: int, end: int, dtype: str, shape: list[int], data_offsets: list[int]
    ) -> None:
        if dtype not in DTYPES:
            raise ModelError(f"Tensor {name} has the type {dtype}, which is not supported.")
        first, last = data_offsets
        if any(type(number) is not int or number < 0 for number in (first, last, *shape)):
            raise ValueError(name)
        if last - first != math.prod(shape) * DTYPES[dtype].itemsize or start + last > end:
            raise _damaged(self._path, f"tensor {name} is not whole")
        self.entries[name] = Entry(DTYPES[dtype], tuple(shape))
        self._offsets[name] = start + first

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        entry = self.entries[name]
        width, item = entry.grid[1], entry.dtype.itemsize
        data = np.empty((len(rows), len(columns) * item), np.uint8)
        runs = data.reshape(1, -1) if len(columns) == width else data
        with self._path.open("rb", buffering=0) as file:
            for row, run in enumerate(runs, rows.start):
                file.seek(self._offsets[name] + (row * width + columns.start) * item)
                unread = run.data
                while unread:
                    if not (count := file.readinto(unread)):
                        raise _damaged(self._path, f"tensor {name} is not whole")
                    unread = unread[count:]
        return torch.from_numpy(data).view(entry.dtype)


class Pickled:
    REMAPS = 16  # the file is mapped afresh this often, which lets go of the pages already read

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mappable = zipfile.is_zipfile(path)
        self._size = path.stat().st_size
        self._unpickle()
        self.entries = {name: Entry(t.dtype, tuple(t.shape)) for name, t in self._tensors.items()}

    def _unpickle(self) -> None:
        try:
            content = torch.load(self._path, "cpu", weights_only=True, mmap=self._mappable)
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"{self._path.name} is not a pickle of tensors alone (weights_only=True), and "
                "loading it could run code. Convert the model to safetensors."
            ) from error
        except (RuntimeError, EOFError, ValueError, LookupError, OSError) as error:
            raise _damaged(self._path, "torch cannot read it") from error
        if not isinstance(content, dict):
            raise _damaged(self._path, "it holds no named tensors")
        self._tensors: dict[str, Tensor] = {
            str(name): value.detach() for name, value in content.items() if torch.is_tensor(value)
        }
        self._bytes_read = 0

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        if self._mappable and self._bytes_read > self._size / self.REMAPS:
            self._unpickle()
        grid = self._tensors[name].reshape(self.entries[name].grid)
        part = grid[rows.start : rows.stop, columns.start : columns.stop]
        self._bytes_read += part.nbytes
        return part.clone(memory_format=torch.contiguous_format)
