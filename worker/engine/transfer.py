"""Moving a step's small arrays from the host to the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def to_device(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """The values as a tensor. A GPU gets them from pinned memory, and the host does not wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
