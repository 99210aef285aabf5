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

from batchmill.worker.layers.parallel import Rank

_HOST = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_TIMEOUT = timedelta(days=1)  # it is the supervisor that notices a hang
_DEATH_NOTICE_SECONDS = 2


class Group:
    """One rank's handle on the process group. A group of one needs no connection."""

    def __init__(self, index: int, count: int, device: torch.device) -> None:
        self.rank = Rank(index, count, self.gather)
        self.device = device
        self.history: list[tuple[int, int]] = []  # each gather's rows and bytes, until cleared
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def join(self, store: TCPStore) -> None:
        """Wait for all the ranks. Nothing listens beyond this machine."""
        os.environ.update(GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE)
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank.index,
            world_size=self.rank.count,
            timeout=_TIMEOUT,
            device_id=self.device if on_gpu else None,
        )

    def gather(self, tensor: Tensor) -> Tensor:
        """The result lasts until the next gather."""
        gathered = self._room_for(tensor.nbytes).view(tensor.dtype)
        _all_gather(gathered, tensor.reshape(-1))
        self.history.append((len(tensor), tensor.nbytes))
        return gathered.view(self.rank.count, *tensor.shape)

    def gather_zeros(self, size: int) -> None:
        """Take part in a gather with this many zero bytes, without allocating memory."""
        gathered = self._room_for(size).zero_()
        _all_gather(gathered, gathered.view(self.rank.count, size)[self.rank.index])

    def minimum(self, number: int) -> int:
        """The smallest of the ranks' numbers. It passes between the hosts, and waits for no GPU."""
        if self.rank.count == 1:
            return number
        numbers = torch.empty(self.rank.count, dtype=torch.int64)
        _all_gather(numbers, torch.tensor([number]))
        return int(numbers.min())

    def _room_for(self, size: int) -> Tensor:
        """A GPU runs its largest step first, so the buffer never moves under a graph."""
        total = self.rank.count * size
        if len(self._buffer) < total:
            self._buffer = self._buffer.new_empty(total, device=self.device)
        return self._buffer[:total]


def _all_gather(gathered: Tensor, own: Tensor) -> None:
    # torch 2.13 renamed it.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    try:
        all_gather(gathered.view(torch.uint8), own.view(torch.uint8))  # as `gather_zeros` sends
    except RuntimeError:
        time.sleep(_DEATH_NOTICE_SECONDS)  # a rank has most likely died: let its cause be reported
        raise


def open_rendezvous() -> TCPStore:
    """Where the ranks meet. Left to itself, a TCPStore would listen on every interface."""
    listener = socket.create_server((_HOST, 0))
    return TCPStore(
        _HOST,
        listener.getsockname()[1],
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_rendezvous(port: int) -> TCPStore:
    return TCPStore(_HOST, port, timeout=_TIMEOUT)
