"""The engine's process: `python -m batchmill.worker.engine.process SOCKET_FD`."""

import gc
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import torch

from batchmill.kernels.interface import UnusableDevice
from batchmill.kernels.select import make_backend
from batchmill.worker.engine.engine import Engine
from batchmill.worker.engine.messages import Add, Cancel, Load, Log, Progress
from batchmill.worker.engine.startup import BackendFactory, start_engine
from batchmill.worker.models.errors import ModelError, ModelUnavailable, UnusableMachine

_HEARTBEAT_SECONDS = 0.5


class Link:
    """The engine's end of the socket. The process ends when the other end closes."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Load | Add | Cancel] = SimpleQueue()
        self._connection = Connection(descriptor)
        Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._connection.send(message)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.inbox.put(self._connection.recv())
        os._exit(0)


class ForwardLogs(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(Log(record.levelno, record.getMessage()))


def main(backend_factory: BackendFactory = make_backend) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the group, they are for the runner
        signal.signal(stop, signal.SIG_IGN)
    with suppress(OSError):  # short of memory, Linux should kill this process, not its supervisor
        Path("/proc/self/oom_score_adj").write_text("1000")
    link = Link(int(sys.argv[1]))
    logging.getLogger("batchmill").addHandler(ForwardLogs(link))
    logging.getLogger("batchmill").setLevel(logging.INFO)

    load = link.inbox.get()
    assert isinstance(load, Load)
    try:
        engine, environment = start_engine(*load, backend_factory)
    except (ModelError, ModelUnavailable) as error:
        link.send(error)
    except UnusableDevice as error:
        link.send(UnusableMachine(str(error)))
    except (MemoryError, torch.OutOfMemoryError):
        link.send(ModelUnavailable("The model does not fit in this worker's memory."))
    else:
        gc.freeze()  # a collection need not walk through torch and the model again
        link.send(environment)
        serve(engine, link)


def serve(engine: Engine, link: Link) -> None:
    unstarted: set[int] = set()
    reported_at = 0.0
    while True:
        while not link.inbox.empty():
            _obey(link.inbox.get(), engine, unstarted)
        chunks = engine.plan()
        ended = engine.take_outcomes()
        starting = [chunk.sequence.key for chunk in chunks if chunk.sequence.key in unstarted]
        unstarted.difference_update(starting, (key for key, _ in ended))
        if ended or starting or time.monotonic() - reported_at > _HEARTBEAT_SECONDS:
            link.send(Progress(ended, starting))
            reported_at = time.monotonic()
        if engine.busy:
            engine.run(chunks)
        else:
            _obey(link.inbox.get(), engine, unstarted)


def _obey(message: Load | Add | Cancel, engine: Engine, unstarted: set[int]) -> None:
    match message:
        case Add(key, generation):
            unstarted.add(key)
            engine.add(key, generation)
        case Cancel(key):
            unstarted.discard(key)
            engine.cancel(key)


if __name__ == "__main__":
    main()
