"""What the ranks of a tensor-parallel engine compute together: over NCCL, or gloo on CPUs."""

import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from batchmill.worker.models.rank import Rank

_HOST = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_PATIENCE = timedelta(days=1)  # it is the supervisor that notices a hang
_OBITUARY_SECONDS = 2


class Group:
    """One rank's end. A group of one needs no connection."""

    def __init__(self, index: int, count: int, device: torch.device) -> None:
        self.rank = Rank(index, count, self.gather)
        self.device = device

    def join(self, store: TCPStore) -> None:
        """Wait for all the ranks. Nothing listens beyond this machine."""
        os.environ.update(GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE)
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank.index,
            world_size=self.rank.count,
            timeout=_PATIENCE,
            device_id=self.device if on_gpu else None,
        )

    def gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self.rank.count, *tensor.shape)
        # torch 2.13 renamed it.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        try:
            all_gather(gathered.view(-1), tensor.reshape(-1))
        except RuntimeError:
            time.sleep(_OBITUARY_SECONDS)  # a rank has most likely died: let its cause be reported
            raise
        return gathered

    def least(self, number: int) -> int:
        """The smallest of the ranks' numbers."""
        if self.rank.count == 1:
            return number
        return int(self.gather(torch.tensor([number], device=self.device)).min())


def open_store() -> TCPStore:
    """Where the ranks meet. Left to itself, a TCPStore would listen on every interface."""
    listener = socket.create_server((_HOST, 0))
    return TCPStore(
        _HOST,
        listener.getsockname()[1],
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_store(port: int) -> TCPStore:
    return TCPStore(_HOST, port, timeout=_PATIENCE)
