"""An engine process's end of the socket to whoever started it."""

import os
import socket
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

from batchmill.worker.engine.ipc import channel


class Link:
    """The process ends when the other end closes."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._connection = socket.socket(fileno=descriptor)
        self._sending = Lock()
        os.set_inheritable(descriptor, False)  # a compiler that held it would hide our death
        Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):
            channel.send(self._connection, [message])

    put_nowait = send  # what a logging QueueHandler calls

    def _receive(self) -> None:
        with suppress(OSError):
            for message in channel.received(self._connection):
                self.inbox.put(message)
        os._exit(0)
