"""Moving a step's small arrays between the host and the device, without waiting for either."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor


def to_device(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """torch does not reuse pinned memory before the copy out of it is done."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def staged(
    shape: tuple[int, ...], device: torch.device
) -> tuple[NDArray[np.int32], Callable[[], Tensor]]:
    """An array to fill, and a function that sends it. It spares `to_device`'s copy on the host."""
    if device.type != "cuda":
        values = np.empty(shape, np.int32)
        return values, lambda: torch.from_numpy(values).to(device)
    pinned = torch.empty(shape, dtype=torch.int32, pin_memory=True)
    return pinned.numpy(), lambda: pinned.to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """A copy that may be read only after a later `fence`."""
    if tensor.is_cpu:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work launched so far, and for none launched later."""
    if device.type == "cpu":
        return lambda: None
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event.synchronize
