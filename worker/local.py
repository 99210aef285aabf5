"""The process behind `batchmill run`: a runner on a folder store, with no services.

It starts its engine at once, and its work when the parent writes a line to say that the job is
stored. It stops, with a checkpoint, on a signal or when the parent goes away.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from batchmill.worker.engine.settings import Machine

if TYPE_CHECKING:
    from batchmill.worker.serving import ModelServer

_CHECKPOINT_SECONDS = 2  # they are cheap in a folder, and they feed the progress bar


def engine_server(machine: Machine) -> "ModelServer":
    from batchmill.worker.server import EngineServer

    return EngineServer(machine)


def main(make_server: Callable[[Machine], "ModelServer"] = engine_server) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and closes our input
    order = json.loads(sys.argv[1])
    server = make_server(Machine(**order["machine"]))
    try:
        _work(server, order["store"])
    finally:
        server.close()
    os._exit(0)  # nothing is left to flush, and tearing down the interpreter takes a while


def _work(server: "ModelServer", folder: str) -> None:
    from batchmill.jobs import logs
    from batchmill.jobs.assembly import assemble
    from batchmill.jobs.settings import Settings
    from batchmill.jobs.store import open_store
    from batchmill.worker.runner.runner import Runner
    from batchmill.worker.runner.shift import Shift

    logs.use_sentences()
    queue = sys.stdin.readline().strip()
    if not queue:
        return
    store, settings = open_store(folder), Settings.load()
    period = min(settings.checkpoint_seconds, _CHECKPOINT_SECONDS)
    settings = settings.model_copy(update={"checkpoint_seconds": period})
    shift = Shift(
        "run",
        store,
        settings,
        queue,
        conclude=lambda survey: assemble(
            store, survey, settings.lease_seconds, give_up=lambda: shift.stopping
        ),
        alone=True,
    )

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        shift.stopping = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    runner = Runner(shift, server)
    runner.stop_on(signal.SIGTERM)
    runner.drain()


if __name__ == "__main__":
    main()
