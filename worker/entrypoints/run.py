"""The process behind `batchmill run` and `Client.local`: a runner on a folder store.

Its standard input is a socket to the parent, `jobs.launch.LocalRunner`:

1. The parent may send models as JSON lines. Each reply says how that model loads here.
2. The parent sends the queue's name once the job is stored.
3. One byte in reply says that the work is done. The parent then assembles the files.
4. The parent may go back to step 2. The model stays loaded.

On SIGTERM, or when the socket closes, the runner checkpoints and stops.
"""

import json
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from batchmill.jobs import logs
from batchmill.jobs.settings import Settings
from batchmill.jobs.state.pins import Pin
from batchmill.jobs.store import open_store
from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import ModelError, ModelUnavailable
from batchmill.worker.runner.context import LOCAL, WorkerContext
from batchmill.worker.runner.runner import Runner
from batchmill.worker.serving.engine_server import EngineServer
from batchmill.worker.serving.interface import ModelServer, PinnedModel

_CHECKPOINT_SECONDS = 2  # they are cheap in a folder, and they feed the progress bar


def main(make_server: Callable[[MachineOptions], ModelServer] = EngineServer) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and closes the socket
    logs.use_sentences()
    options = json.loads(sys.argv[1])
    server = make_server(MachineOptions(**options["machine"]))
    parent = socket.socket(fileno=0)
    with suppress(ConnectionError), closing(server):
        _serve(parent, server, options["store"])
    if options["temporary"] and _has_gone(parent):  # a killed parent could not delete it
        shutil.rmtree(options["temporary"], ignore_errors=True)
    os._exit(0)  # an orderly exit would wait for the threads of an abandoned download


def _serve(parent: socket.socket, server: ModelServer, store: str) -> None:
    settings, lines = Settings.load(), parent.makefile()
    while (line := lines.readline().strip()).startswith("{"):
        model = json.loads(line)
        is_allowed = settings.allows_model(model["name"])
        reply = _describe(server, parent, model, settings) if is_allowed else None
        parent.sendall(f"{json.dumps(reply)}\n".encode())
    if not line:
        return
    period = min(settings.checkpoint_seconds, _CHECKPOINT_SECONDS)
    settings = settings.model_copy(update={"checkpoint_seconds": period})
    context = WorkerContext("run", open_store(store), settings, queue=line, mode=LOCAL)

    queues: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        with suppress(ConnectionError):
            for queue in lines:
                queues.put(queue.strip())
        context.stop()
        queues.put("")

    threading.Thread(target=listen, daemon=True).start()
    runner = Runner(context, server)
    runner.stop_on(signal.SIGTERM)
    while context.queue:
        runner.drain()
        if context.stopping:
            return
        parent.sendall(b".")
        context.queue = queues.get()


def _has_gone(parent: socket.socket) -> bool:
    try:
        return not parent.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def _describe(
    server: ModelServer, parent: socket.socket, model: dict[str, Any], settings: Settings
) -> dict[str, Any] | None:
    """Load a model, and return its revision and environment, or None if it does not load."""
    has_parent_gone = partial(_has_gone, parent)
    with suppress(ModelError, ModelUnavailable):
        name, earlier = model["name"], Pin.parse(model["revision"] or "")
        pin = Pin(earlier.revision or server.pin(name))
        if base := server.base_of(name, pin.revision, model["base"], has_parent_gone):
            if not settings.allows_model(base):
                return None
            # As for the model, a commit is kept, but a folder has only its present contents.
            is_kept = base == earlier.base and not base.startswith("/")
            pin = Pin(
                pin.revision, base, earlier.base_revision if is_kept else server.pin_base(base)
            )
        pinned = PinnedModel(name, str(pin), model["quantize"], model["dtype"], model["kv_dtype"])
        return {"revision": pinned.revision, **asdict(server.load(pinned, has_parent_gone))}
    return None


if __name__ == "__main__":
    main()
