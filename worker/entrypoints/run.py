"""The process behind `batchmill run`: a runner on a folder store, with no services.

Its standard input is a socket. The parent sends the folder's lock and an order, on which the engine
starts. It may ask how models load here, and then sends the queue's name to say that the job is
stored. One byte in reply says that the work is done: the parent assembles the files while the
engine ends. On a signal, or when the parent goes away, it stops with a checkpoint.
"""

import gc
import json
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NoReturn

from batchmill.worker.engine.settings import MachineOptions

if TYPE_CHECKING:
    from batchmill.worker.serving.interface import ModelServer

_CHECKPOINT_SECONDS = 2  # they are cheap in a folder, and they feed the progress bar


def engine_server(machine: MachineOptions) -> "ModelServer":
    from batchmill.worker.serving.engine_server import EngineServer

    return EngineServer(machine)


def main(make_server: Callable[[MachineOptions], "ModelServer"] = engine_server) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and closes the socket
    gc.set_threshold(50_000)  # imports and answers make many objects and no garbage
    with suppress(ConnectionError):
        _obey(socket.socket(fileno=0), make_server)
    os._exit(0)  # nothing is left to flush, and tearing down the interpreter takes a while


def _obey(parent: socket.socket, make_server: Callable[[MachineOptions], "ModelServer"]) -> None:
    from batchmill.jobs import logs
    from batchmill.jobs.settings import Settings
    from batchmill.jobs.store import open_store
    from batchmill.worker.runner.context import WorkerContext
    from batchmill.worker.runner.runner import Runner

    logs.use_sentences()
    socket.recv_fds(parent, 1, 1)  # the lock, which is held until this process ends
    lines = parent.makefile()
    order = json.loads(lines.readline() or "null")
    if order is None:
        return
    os.environ.update(order["settings"])
    with closing(make_server(MachineOptions(**order["machine"]))) as server:
        settings = Settings.load()
        while (queue := lines.readline().strip()).startswith("{"):
            model = json.loads(queue)
            is_allowed = settings.allows_model(model["name"])
            reply = _describe(server, parent, model) if is_allowed else None
            parent.sendall(f"{json.dumps(reply)}\n".encode())
        if not queue:
            return
        period = min(settings.checkpoint_seconds, _CHECKPOINT_SECONDS)
        settings = settings.model_copy(update={"checkpoint_seconds": period})
        context = WorkerContext("run", open_store(order["store"]), settings, queue, alone=True)

        def stop_with_parent() -> None:
            with suppress(ConnectionError):
                parent.recv(1)
            context.stopping = True

        threading.Thread(target=stop_with_parent, daemon=True).start()
        runner = Runner(context, server)
        runner.stop_on(signal.SIGTERM)
        runner.drain()
        parent.sendall(b".")


def _describe(
    server: "ModelServer", parent: socket.socket, model: dict[str, Any]
) -> dict[str, Any] | None:
    """The model's revision and environment, or None if it does not load. It stays loaded."""
    from batchmill.worker.errors import ModelError, ModelUnavailable
    from batchmill.worker.serving.interface import PinnedModel

    def has_parent_gone() -> bool:
        return bool(select.select([parent], [], [], 0)[0])

    with suppress(ModelError, ModelUnavailable):
        pinned = PinnedModel(**model | {"revision": model["revision"] or server.pin(model["name"])})
        return {"revision": pinned.revision, **asdict(server.load(pinned, has_parent_gone))}
    return None


if __name__ == "__main__":
    main()
