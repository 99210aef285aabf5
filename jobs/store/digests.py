"""Digests of values, and of streams as they are read."""

import hashlib
from collections.abc import Callable

import orjson

from batchmill.jobs.inputs.streams import Readable


def digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


class Hashed:
    """A stream that feeds a hash as it is read."""

    def __init__(self, stream: Readable, update: Callable[[bytes], None]) -> None:
        self._stream, self._update, self.close = stream, update, stream.close

    def read(self, size: int, /) -> bytes:
        self._update(data := self._stream.read(size))
        return data
