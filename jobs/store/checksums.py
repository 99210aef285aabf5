"""Checksums, which show that stored bytes are whole."""

import hashlib
from typing import BinaryIO

import orjson

from batchmill.jobs.errors import Damaged
from batchmill.jobs.streams import Chunks, Readable, as_file, chunks_of


class Checksum:
    """A running checksum. Its text is the length, a hyphen and the start of the SHA-256."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.length = 0

    def update(self, data: bytes) -> None:
        self.hash.update(data)
        self.length += len(data)

    def __str__(self) -> str:
        return checksum_text(self.length, self.hash.hexdigest())


def checksum_text(length: int, sha256: str) -> str:
    return f"{length}-{sha256[:16]}"


def checksum(data: bytes) -> str:
    return checksum_text(len(data), hashlib.sha256(data).hexdigest())


def digest(value: object) -> str:
    """A short hash of a JSON value, which does not depend on the order of its keys."""
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def verified(stream: Readable, expected: str, address: str) -> BinaryIO:
    """The same stream, which raises Damaged at its end unless its checksum starts as `expected`."""

    def chunks() -> Chunks:
        running = Checksum()
        for chunk in chunks_of(stream):
            running.update(chunk)
            yield chunk
        if not str(running).startswith(expected):
            raise Damaged(f"{address} is damaged: it is not the file that was stored.")

    return as_file(chunks(), stream.close)
