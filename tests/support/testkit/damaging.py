"""Ways to damage a folder store, and a real worker within the test's process to meet them."""

import threading
import time

from batchmill.worker.entrypoints.fleet import Worker
from testkit.echo import EchoServer

_PATIENCE_SECONDS = 60


def _flip(data, dice):
    at = dice.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def _zero_a_stretch(data, dice):
    at = dice.randrange(len(data))
    return (data[:at] + bytes(16) + data[at + 16 :])[: len(data)]


HARMS = {
    "cut": lambda data, dice: data[: -dice.randint(2, 40)],
    "emptied": lambda data, dice: b"",
    "garbage": lambda data, dice: dice.randbytes(len(data)),
    "zeroed": _zero_a_stretch,
    "other_json": lambda data, dice: dice.choice(
        [b"{}\n", b"[]\n", b"null\n", b'{"format": "1"}\n']
    ),
    "flipped": _flip,
}


def harm(path, how, dice):
    path.write_bytes(HARMS[how](path.read_bytes() or b"not empty" * 9, dice))


def cut(path, count=40):
    path.write_bytes(path.read_bytes()[:-count])


def work(client, until=None):
    """Run a worker on the echo engine until it is idle, or else until `until()` holds."""
    worker = Worker(client, EchoServer(), "default")
    has_left, deadline = threading.Event(), time.monotonic() + _PATIENCE_SECONDS

    def watch():
        while not has_left.wait(0.05):
            if time.monotonic() > deadline or (until and until()):
                worker.context.stopping = True

    threading.Thread(target=watch, daemon=True).start()
    try:
        worker.work(exit_when_idle=None if until else 0)
    finally:
        has_left.set()
    assert time.monotonic() < deadline, "the worker did not leave"
