"""An engine process's end of the socket to whoever started it."""

import os
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any


class Link:
    """The process ends when the other end closes."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._connection = Connection(descriptor)
        self._sending = Lock()
        os.set_inheritable(descriptor, False)  # a compiler that held it would hide our death
        Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):
            self._connection.send(message)

    put_nowait = send  # what a logging QueueHandler calls

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.inbox.put(self._connection.recv())
        os._exit(0)
