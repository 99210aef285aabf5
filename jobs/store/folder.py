"""A store in a folder, shared by the processes of one machine."""

import errno
import fcntl
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from batchmill.jobs.errors import StoreError, StoreUnavailable
from batchmill.jobs.paths import expand
from batchmill.jobs.store.base import Entry, Store, Upload, Versioned

_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR}
_ABSENT = FileNotFoundError, NotADirectoryError  # as on S3, no object lies under another
_LOCK_PATIENCE_SECONDS = 5


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = StoreError if error.errno in _PERMANENT else StoreUnavailable
        raise kind(f"Cannot use {path}: {error.strerror}.") from error


class FolderStore(Store):
    def __init__(self, address: str) -> None:
        self._root = expand(address).absolute()
        self.address = str(self._root)

    def get(self, key: str) -> Versioned | None:
        path = self._path(key)
        with _explained(path), suppress(*_ABSENT):
            data = path.read_bytes()
            return Versioned(data, _version(data))
        return None

    def open(self, key: str, start: int = 0) -> BinaryIO | None:
        path = self._path(key)
        with _explained(path), suppress(*_ABSENT):
            file = path.open("rb")
            file.seek(start)
            return file
        return None

    def put(self, key: str, data: bytes) -> None:
        with Draft(self._path(key)) as draft:
            draft.write(data)
            draft.overwrite()

    def swap(self, key: str, data: bytes, version: str | None) -> str | None:
        path = self._path(key)
        if path.exists() == (version is None):
            return None
        with Draft(path) as draft:
            draft.write(data)
            written = draft.commit() if version is None else draft.replace(version)
        return _version(data) if written else None

    def upload(self, key: str, expected_bytes: int = 0) -> Upload:
        return Draft(self._path(key))

    def entries(self, folder: str, after: str = "") -> Iterator[Entry]:
        path = self._path(folder)
        children: dict[str, os.DirEntry[str]] = {}
        with _explained(path), suppress(*_ABSENT), os.scandir(path) as scan:
            children = {folder + each.name + ("/" if each.is_dir() else ""): each for each in scan}
        for key, child in sorted(children.items()):
            if key.endswith("/"):
                if key > after or after.startswith(key):
                    yield from self.entries(key, after)
            elif key > after and not child.name.startswith("."):
                try:
                    status = child.stat()
                except FileNotFoundError:
                    continue
                yield Entry(key, status.st_size, status.st_mtime)

    def size_of(self, key: str) -> int | None:
        path = self._path(key)
        with _explained(path), suppress(*_ABSENT):
            return path.stat().st_size if path.is_file() else None
        return None

    def delete(self, key: str) -> None:
        path = self._path(key)
        with _explained(path), suppress(*_ABSENT), _locked(path):
            path.unlink()

    def delete_folder(self, folder: str) -> None:
        path = self._path(folder)
        with _explained(path), suppress(*_ABSENT):
            while path.exists():
                with suppress(FileNotFoundError):  # another process is deleting it too
                    shutil.rmtree(path)

    def delete_empty_parents(self, key: str) -> None:
        for parent in Path(key).parents[:-2]:  # the store and its top folders stay
            with suppress(OSError):
                self._path(str(parent)).rmdir()

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(f"{key!r} would leave the store")
        return self._root / key


class Draft(Upload):
    """A file that is written under a hidden name beside its destination, and then renamed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = path.with_name(f".{uuid.uuid4().hex}")
        with _explained(path.parent):
            try:
                self._file = self._open()
            except FileNotFoundError:  # `delete_empty_parents` took the folder in between
                self._file = self._open()

    def _open(self) -> BinaryIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._draft.open("xb")

    def write(self, data: bytes) -> None:
        with _explained(self._path):
            self._file.write(data)

    def commit(self) -> bool:
        with self._publishing(), suppress(FileExistsError):
            self._path.hardlink_to(self._draft)
            return True
        return False

    def overwrite(self) -> None:
        with self._publishing():
            self._draft.replace(self._path)

    def replace(self, version: str) -> bool:
        with self._publishing(), _locked(self._path) as current:
            if current is None or _version(current.read()) != version:
                return False
            self._draft.replace(self._path)
            return True

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._draft.unlink()

    @contextmanager
    def _publishing(self) -> Iterator[None]:
        """Flush the bytes before the name appears, and the name before anything refers to it."""
        with _explained(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
            yield
            directory = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO | None]:
    """The file now at `path`, which nobody else will replace or delete meanwhile."""
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            file = path.open("rb")
        except FileNotFoundError:
            yield None
            return
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except (BlockingIOError, FileNotFoundError):
                is_current = False
            if is_current:
                yield file
                return
        time.sleep(0.002)
    raise StoreUnavailable(f"Another process has kept {path} locked.")


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()  # most CPUs have instructions for this one
