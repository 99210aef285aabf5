"""A supervised engine that the harness keeps for the length of its run."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from batchmill.worker import sources
from batchmill.worker.engine.ipc.messages import Load
from batchmill.worker.engine.request import Completion, EngineRequest, RequestFailed
from batchmill.worker.harness.arguments import ModelArguments
from batchmill.worker.serving.devices import refuse_early
from batchmill.worker.supervision.supervisor import Supervisor

_BACKLOG = 2048  # requests in the engine at once, or two full batches if that is more


class Session:
    def __init__(self, arguments: ModelArguments) -> None:
        machine = arguments.machine()
        self._supervisor = Supervisor(machine.hang_seconds)
        holds = ExitStack()  # a training script may make a session for each of its checkpoints
        weakref.finalize(self, holds.close)
        weakref.finalize(self, self._supervisor.close)
        refuse_early(machine)
        name = arguments.pretrained
        if arguments.revision not in (None, "main"):
            name += f"@{arguments.revision}"
        self.revision = sources.pin_with_base(name, arguments.base)
        self.folder = sources.fetch(name, self.revision, holds=holds)
        load = Load(self.folder, machine, arguments.quantize, arguments.dtype, arguments.kv_dtype)
        self.environment = self._supervisor.load(load, give_up=lambda: False)
        self._first_key = 0
        self._backlog = max(_BACKLOG, 2 * (machine.max_sequences or 0))

    def complete(self, requests: Sequence[EngineRequest]) -> Iterator[tuple[int, Completion]]:
        """Yield each completion with its index. A failure raises: the harness cannot record one."""
        first, self._first_key = self._first_key, self._first_key + len(requests)
        waiting = sorted(range(len(requests)), key=lambda n: requests[n].prompt, reverse=True)
        running: set[int] = set()
        try:
            while waiting or running:
                while waiting and len(running) < self._backlog:
                    running.add(index := waiting.pop())
                    self._supervisor.add(first + index, requests[index])
                for key, outcome in self._supervisor.poll(timeout=1):
                    running.remove(key - first)
                    if isinstance(outcome, RequestFailed):
                        raise outcome
                    yield key - first, outcome
        finally:
            for index in running:
                self._supervisor.cancel(first + index)
