"""An engine process with no model, which starts quickly. A prompt's one word says what to do."""

import os
import sys
import time

from batchmill.worker.engine.ipc.link import Link
from batchmill.worker.engine.ipc.messages import Add, StepReport
from batchmill.worker.engine.request import Completion
from batchmill.worker.engine.settings import Environment

BATCH = 12

link = Link(int(sys.argv[1]))
state = link.inbox.get().folder  # its files stand for what happens to the machine
if (state / "crashes in loading").exists():
    os._exit(9)
fallbacks = ["sampler"] if (state / "has other kernels").exists() else []
link.send(Environment("float32", None, "cpu", None, "toy", fallbacks))

waiting = {}


def is_lonely():
    return list(waiting.values()) == ["wait for company"] and not (state / "has hung").exists()


while True:
    while not waiting or not link.inbox.empty() or is_lonely():
        message = link.inbox.get()
        if not isinstance(message, Add):
            waiting.pop(message.key, None)
        elif message.request.prompt == ["crash on arrival"]:
            os._exit(9)
        else:
            waiting[message.key] = message.request.prompt[0]
    batch = {key: waiting.pop(key) for key in list(waiting)[:BATCH]}
    link.send(StepReport([], list(batch)))
    if "crash" in batch.values() or {"flint", "steel"} <= set(batch.values()):
        os._exit(9)
    if "hang" in batch.values():
        (state / "has hung").touch()
        (state / "hangs").touch()
        time.sleep(3600)
    link.send(StepReport([(key, Completion([key], "stop")) for key in batch], []))
