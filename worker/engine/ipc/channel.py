"""Pickled messages over a socket, in few system calls.

After each call a thread may wait 5 ms for the GIL. So one call takes many small messages, or all
of a large one, and the sender is not kept waiting by a busy receiver.
"""

import pickle
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

_LENGTH = struct.Struct("=Q")
_READ_BYTES = 1 << 16


def send(connection: socket.socket, messages: Sequence[object]) -> None:
    data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    connection.sendall(_LENGTH.pack(len(data)) + data)


def received(connection: socket.socket) -> Iterator[Any]:
    """Each message in turn, until the other end closes."""
    buffer, wanted = bytearray(), _LENGTH.size
    while True:
        while (missing := wanted - len(buffer)) > 0:
            flags = socket.MSG_WAITALL if missing >= _READ_BYTES else 0
            if not (more := connection.recv(max(missing, _READ_BYTES), flags)):
                return
            buffer += more
            del more  # it may be large
        wanted = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) >= wanted:
            yield from pickle.loads(memoryview(buffer)[_LENGTH.size : wanted])
            del buffer[:wanted]
            wanted = _LENGTH.size
