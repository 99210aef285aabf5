"""An engine process, seen from outside. Sending never waits on it."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NamedTuple

from batchmill.worker.engine.ipc import channel
from batchmill.worker.errors import ModelError, ModelUnavailable

ENGINE_COMMAND = (sys.executable, "-P", "-m", "batchmill.worker.engine")
_EXIT_GRACE_SECONDS = 5

log = logging.getLogger("batchmill.engine")


class Exited(NamedTuple):
    """The last thing received from a process."""

    status: int

    @property
    def killed(self) -> bool:
        """Ended as Linux ends a process when memory runs out."""
        return self.status == -signal.SIGKILL

    def while_loading(self) -> Exception:
        if self.killed:
            return ModelUnavailable("The engine was killed while loading; memory may be short.")
        return ModelError(f"The engine crashed while loading the model ({self}).")

    def __str__(self) -> str:
        if self.status >= 0:
            return f"exit status {self.status}"
        return signal.strsignal(-self.status) or f"signal {-self.status}"


class EngineProcess:
    def __init__(self, command: Sequence[str] = ENGINE_COMMAND) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout belongs to the command's results
                env={"OPENBLAS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1", **os.environ},
            )
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._outbox: SimpleQueue[Sequence[object] | None] = SimpleQueue()
        Thread(target=self._write, args=[ours.dup()], daemon=True).start()
        Thread(target=self._read, args=[ours], daemon=True).start()

    def send(self, *messages: object) -> None:
        self._outbox.put(messages)

    def receive(self, timeout: float | None) -> object | None:
        try:
            return self._inbox.get(timeout=timeout and max(timeout, 0))
        except Empty:
            return None

    def kill(self) -> None:
        self._process.kill()
        self._outbox.put(None)

    def wait(self) -> None:
        """Wait until a killed process has given back its memory."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_GRACE_SECONDS)

    def _write(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while (messages := self._outbox.get()) is not None:
                channel.send(connection, messages)

    def _read(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            for message in channel.received(connection):
                if isinstance(message, logging.LogRecord):
                    log.log(message.levelno, "%s", message.getMessage())
                else:
                    self._inbox.put(message)
        self._inbox.put(Exited(self._process.wait()))
