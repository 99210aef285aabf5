"""The store's interface. Every write is atomic: a reader sees all of an object or none."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Other = TypeVar("Other")


class Versioned(NamedTuple):
    data: bytes
    version: str  # follows the content, so a document that is rewritten must never repeat itself


class Entry(NamedTuple):
    key: str
    size: int
    modified_at: float


class Upload(ABC):
    """A new object, written in parts. Leaving the block uncommitted discards it."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def commit(self) -> bool:
        """Publish the object, unless the key exists. Returns whether it is known to be ours."""

    @abstractmethod
    def discard(self) -> None:
        """Drop what was written. This does nothing after `commit`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


class Store(ABC):
    """Keys are relative and use "/"; no key is also a folder. Safe to share between threads.

    Every method may raise StoreError. After one, a write may or may not have happened.
    """

    address: str

    @abstractmethod
    def get(self, key: str) -> Versioned | None: ...

    @abstractmethod
    def open(self, key: str, start: int = 0) -> BinaryIO | None:
        """Stream an object from byte `start`."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, key: str, data: bytes, version: str | None) -> str | None:
        """Write only if the object is at `version`, or absent if that is None.

        Returns the new version, or None if the condition failed. Racing writers must not write
        equal bytes if they need to know who won.
        """

    @abstractmethod
    def upload(self, key: str, expected_bytes: int = 0) -> Upload:
        """Begin a new object. On S3 it can hold 78 GiB, or twice `expected_bytes` if more."""

    @abstractmethod
    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        """The objects at any depth under `folder`, which ends in "/", with keys beyond `after`.

        Lazy, and in key order if all keys are equally deep.
        """

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None: ...

    def delete_empty_parents(self, key: str) -> None:  # noqa: B027
        """Drop the empty folders above a deleted key. Only a store on disk has any."""

    def create(self, key: str, data: bytes) -> bool:
        return self.swap(key, data, None) is not None

    def exists(self, key: str, size: int) -> bool:
        """Whether an object of a known size is still there. This reads only its last byte."""
        last_byte = self.open(key, max(size - 1, 0))
        if last_byte is None:
            return False
        with last_byte:
            last_byte.read()  # so that the connection can be used again
        return True

    def size_of(self, key: str) -> int | None:
        entries = self.entries(key[: key.rfind("/") + 1], after=key[:-1])
        near = takewhile(lambda entry: entry.key <= key, entries)
        return next((entry.size for entry in near if entry.key == key), None)

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function that uses the store to each item, at once if that is quicker."""
        return [call(item) for item in items]

    def both(
        self, first: Callable[[], Result], second: Callable[[], Other]
    ) -> tuple[Result, Other]:
        """Two calls in any order, at once if that is quicker. If both fail, raises the first's."""
        calls: list[Callable[[], Any]] = [first, second]
        one, other = self.map(lambda call: call(), calls)
        return one, other
