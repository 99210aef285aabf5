"""The process behind `batchmill run`: a runner on a folder store, with no services.

Its standard input is a socket to the parent, `jobs.launch.LocalRunner`:

1. The parent may send models as JSON lines. Each reply says how that model loads here.
2. The parent sends the queue's name once the job is stored.
3. One byte in reply says that the work is done. The parent then assembles the files.

On SIGTERM, or when the socket closes, the runner checkpoints and stops.
"""

import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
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
    with suppress(ConnectionError), closing(server):
        _serve(socket.socket(fileno=0), server, options["store"])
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

    def stop_with_parent() -> None:
        with suppress(ConnectionError):
            parent.recv(1)
        context.stop()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    runner = Runner(context, server)
    runner.stop_on(signal.SIGTERM)
    runner.drain()
    parent.sendall(b".")


def _describe(
    server: ModelServer, parent: socket.socket, model: dict[str, Any], settings: Settings
) -> dict[str, Any] | None:
    """Load a model, and return its revision and environment, or None if it does not load."""

    def has_parent_gone() -> bool:
        return bool(select.select([parent], [], [], 0)[0])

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
