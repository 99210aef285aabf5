"""The other ranks of a tensor-parallel engine, as the first one sees them.

The first rank schedules and samples. A follower is a process that mirrors each forward pass on
its own part of the model. When any rank ends they all do, and the supervisor starts them anew.
"""

import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread

from torch import Tensor

from batchmill.kernels.shortage import is_out_of_memory
from batchmill.worker.engine.distributed.group import Group, open_rendezvous
from batchmill.worker.engine.distributed.lockstep import StepAbandoned
from batchmill.worker.engine.ipc.child import EngineProcess, Exited
from batchmill.worker.engine.ipc.messages import Follow, Load, Loaded
from batchmill.worker.engine.model_runner.host_batch import HostBatch
from batchmill.worker.engine.model_runner.runner import ModelRunner
from batchmill.worker.engine.settings import FallbackRefused

log = logging.getLogger(__name__)


class Followers:
    def __init__(self, group: Group, load: Load, command: Sequence[str]) -> None:
        """The followers start loading at once."""
        self._group = group
        self._store = open_rendezvous()
        self._processes = {index: EngineProcess(command) for index in range(1, group.rank.count)}
        for index, process in self._processes.items():
            process.send(Follow(load, index, self._store.port))

    def join(self) -> list[Loaded]:
        """Wait until all have loaded, and return each one's fallbacks."""
        reports = []
        for index, process in self._processes.items():
            match process.receive(timeout=None):
                case Loaded() as loaded:
                    reports.append(loaded)
                case Exited() as exited:
                    raise exited.while_loading()
                case FallbackRefused() as refusal:
                    raise FallbackRefused(f"Rank {index}: {refusal}")
                case Exception() as error:
                    raise error
            Thread(target=_exit_with, args=[index, process], daemon=True).start()
        self._group.join(self._store)
        return reports

    def forward(self, own: ModelRunner, tokens: Tensor, batch: HostBatch) -> Tensor:
        for process in self._processes.values():
            process.send(batch)
        with _fatal_if_out_of_memory():
            return own(tokens, batch)


def mirror(own: ModelRunner, batch: HostBatch) -> None:
    """A follower's side of `Followers.forward`."""
    with suppress(StepAbandoned), _fatal_if_out_of_memory():
        own(own.dummy_tokens(len(batch.positions)), batch)


def _exit_with(index: int, process: EngineProcess) -> None:
    """End this rank when a follower ends, or it could wait for ever in a gather."""
    last_message = process.receive(timeout=None)
    log.warning("Rank %d has ended (%s), so all the ranks end.", index, last_message)
    if isinstance(last_message, Exited) and not last_message.killed:
        os._exit(1)
    _end_as_out_of_memory()


@contextmanager
def _fatal_if_out_of_memory() -> Iterator[None]:
    """If a shortage has left the others waiting for this rank, a smaller step cannot help."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not isinstance(error, StepAbandoned):
            log.warning("A rank ran out of memory. Lower --max-batch-tokens or --kv-cache-mb.")
            _end_as_out_of_memory()
        raise


def _end_as_out_of_memory() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
