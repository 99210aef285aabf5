"""The length and checksum by which stored bytes are known to be whole."""

import hashlib
import re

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
        return f"{self._length}-{self._hash.hexdigest()[:16]}"


def checksum(data: bytes) -> str:
    running = Checksum()
    running.update(data)
    return str(running)


def is_checksum(text: str) -> bool:
    return _CHECKSUM.fullmatch(text) is not None
