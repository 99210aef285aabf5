"""The length and checksum by which stored bytes are known to be whole."""

import hashlib
import io
import re
from typing import TYPE_CHECKING, Any, BinaryIO

from batchmill.jobs.errors import Damaged

if TYPE_CHECKING:
    from batchmill.jobs.inputs.streams import Readable

_CHECKSUM = re.compile(r"[0-9]+-[0-9a-f]{16}")


class Checksum:
    """Takes the bytes in blocks. Its text is their length, a hyphen and the start of SHA-256."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._length = 0

    def update(self, data: bytes) -> None:
        self._hash.update(data)
        self._length += len(data)

    def __str__(self) -> str:
        return checksum_text(self._length, self._hash.hexdigest())


def checksum_text(length: int, sha256: str) -> str:
    return f"{length}-{sha256[:16]}"


def checksum(data: bytes) -> str:
    running = Checksum()
    running.update(data)
    return str(running)


def is_checksum(text: str) -> bool:
    return _CHECKSUM.fullmatch(text) is not None


def verified(stream: "Readable", expected: str, address: str) -> BinaryIO:
    """The same stream, which raises Damaged at its end unless its checksum starts as `expected`."""
    return io.BufferedReader(_Verified(stream, expected, address), 1 << 18)


class _Verified(io.RawIOBase):
    def __init__(self, stream: "Readable", expected: str, address: str) -> None:
        self._stream = stream
        self._expected = expected
        self._address = address
        self._checksum = Checksum()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._checksum.update(data)
        if not data and not str(self._checksum).startswith(self._expected):
            raise Damaged(f"{self._address} is damaged: it is not the file that was stored.")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()
