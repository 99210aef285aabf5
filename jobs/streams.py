"""Adapters between byte streams and iterators of chunks."""

import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol, cast

Chunks = Iterator[bytes]

_CHUNK_BYTES = 1 << 18


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def chunks_of(stream: Readable) -> Chunks:
    while chunk := stream.read(_CHUNK_BYTES):
        yield chunk


def is_seekable(stream: Readable) -> bool:
    return isinstance(stream, io.IOBase | Hashed) and stream.seekable()


def as_file(chunks: Chunks, on_close: Callable[[], None] = lambda: None) -> io.BufferedReader:
    return io.BufferedReader(_ChunkStream(chunks, on_close), _CHUNK_BYTES)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Chunks, on_close: Callable[[], None]) -> None:
        self._chunks = filter(None, chunks)
        self._on_close = on_close
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size

    def close(self) -> None:
        self._on_close()
        super().close()


class Hashed:
    """A stream that feeds a hash as it is read, and adds `separator` to the hash when closed."""

    def __init__(
        self, stream: Readable, update: Callable[[bytes], None], separator: bytes = b""
    ) -> None:
        self._stream, self._update, self._separator = stream, update, separator

    def read(self, size: int, /) -> bytes:
        self._update(data := self._stream.read(size))
        return data

    def seekable(self) -> bool:
        return is_seekable(self._stream)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return cast("BinaryIO", self._stream).seek(offset, whence)

    def tell(self) -> int:
        return cast("BinaryIO", self._stream).tell()

    @property
    def closed(self) -> bool:
        return cast("BinaryIO", self._stream).closed

    def close(self) -> None:
        self._update(self._separator)
        self._stream.close()
