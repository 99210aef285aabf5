"""Starts the worker's processes. Jobs never import the worker, and this imports nothing slow."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from batchmill.jobs.errors import BatchmillError

LOCAL_RUNNER = (sys.executable, "-P", "-m", "batchmill.worker.entrypoints.run")
FLEET_WORKER = (sys.executable, "-P", "-m", "batchmill.worker.entrypoints.fleet")
STATE_FOLDER = ".batchmill"
_LOCK_PATIENCE_SECONDS = 10  # the runner of a killed `run` needs a moment to notice


def worker_command(
    machine: Mapping[str, Any],
    queue: str = "default",
    exit_when_idle: float | None = None,
    metrics_host: str = "127.0.0.1",
    metrics_port: int | None = None,
) -> list[str]:
    """The worker takes its settings from the environment."""
    order = {
        "machine": machine,
        "queue": queue,
        "exit_when_idle": exit_when_idle,
        "metrics_host": metrics_host,
        "metrics_port": metrics_port,
    }
    return [*FLEET_WORKER, json.dumps(order)]


class _RunnerProcess:
    """It does its imports, and then waits for an order on its standard input, a socket."""

    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(LOCAL_RUNNER, stdin=theirs.fileno(), stdout=2)

    def send(self, line: str) -> None:
        with suppress(ConnectionError):
            self.channel.sendall(f"{line}\n".encode())

    def reap(self) -> None:
        """If it is at work, it checkpoints first."""
        self.channel.close()
        self.process.wait()


_started_early: list[_RunnerProcess] = []


@contextmanager
def head_start(is_wanted: bool) -> Iterator[None]:
    """Start the next LocalRunner's process now, so that its imports go on beside ours."""
    if is_wanted:
        _started_early.append(_RunnerProcess())
    try:
        yield
    finally:
        while _started_early:
            unused = _started_early.pop()
            unused.process.kill()
            unused.reap()


class LocalRunner:
    """A runner on a private folder store within `out`. Its engine starts at once."""

    def __init__(self, out: Path, machine: Mapping[str, Any]) -> None:
        self.out = out
        self.machine = machine
        self.store = out.absolute() / STATE_FOLDER
        self._lock = self._take_lock()
        self._child = self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.reap()
        os.close(self._lock)

    def restart(self) -> None:
        self._child.reap()
        self._child = self._spawn()

    def ask(self, question: Mapping[str, Any]) -> Any:
        """The runner's reply, before `begin`. None if it died over the question."""
        self._child.send(json.dumps(question))
        with suppress(ConnectionError), self._child.channel.makefile() as replies:
            if reply := replies.readline():
                return json.loads(reply)
        self.restart()
        return None

    def begin(self, queue: str) -> None:
        self._child.send(queue)

    def wait(self, timeout: float) -> int | None:
        """0 once it has no more to write, or its exit status if it dies. None until then."""
        if not select.select([self._child.channel], [], [], timeout)[0]:
            return None
        with suppress(ConnectionError):
            if self._child.channel.recv(1):
                return 0
        return self._child.process.wait()

    def _spawn(self) -> _RunnerProcess:
        child = _started_early.pop() if _started_early else _RunnerProcess()
        settings = {name: it for name, it in os.environ.items() if name.startswith("BATCHMILL_")}
        with suppress(ConnectionError):  # it shares the lock, as it may outlive us
            socket.send_fds(child.channel, [b"."], [self._lock])
        order = {"machine": self.machine, "store": str(self.store), "settings": settings}
        child.send(json.dumps(order))
        return child

    def _take_lock(self) -> int:
        try:
            self.store.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.store / "lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise BatchmillError(f"Cannot write to {self.out}: {error.strerror}.") from None
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            time.sleep(0.05)
        os.close(lock)
        raise BatchmillError(f"Another `batchmill run` is writing to {self.out}.")
