"""The folders that a pattern matches, on this machine or in S3, and the files in them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from batchmill.jobs.errors import BatchmillError
from batchmill.jobs.evaluation.suites.models import WILDCARD
from batchmill.jobs.requests.errors import printable


class File(NamedTuple):
    size: int
    version: str  # changes with its content
    changed_at: float


class Tree(Protocol):
    """A folder's address has no final slash. What does not exist is empty."""

    def subfolders(self, folder: str, prefix: str) -> list[str]: ...

    def files(self, folder: str) -> dict[str, File]: ...

    def read(self, address: str, start: int, length: int) -> bytes: ...

    def is_sparse(self, address: str) -> bool:
        """Whether a part of the file has never been written."""


def tree_of(pattern: str) -> Tree:
    return _Bucket(pattern.split("/")[2]) if pattern.startswith("s3://") else _Disk()


def matching(tree: Tree, pattern: str) -> list[str]:
    """Only levels with a wildcard are listed, so a trainer's other files cost nothing."""
    root, *parts = pattern.split("/")
    folders = [root]
    for part in parts:
        if wildcard := WILDCARD.search(part):
            folders = [
                f"{folder}/{name}"
                for folder in folders
                for name in tree.subfolders(folder, part[: wildcard.start()])
                if _matches(name, part) and printable(name) == name
            ]
        else:
            folders = [f"{folder}/{part}" for folder in folders]
    return folders


def is_match(address: str, pattern: str) -> bool:
    names, parts = address.split("/"), pattern.split("/")
    return len(names) == len(parts) and all(map(_matches, names, parts))


def _matches(name: str, part: str) -> bool:
    """As in a shell, a wildcard passes over hidden folders, where uploaders keep their drafts."""
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))


class _Disk:
    def subfolders(self, folder: str, prefix: str) -> list[str]:
        with _explained():
            return [entry.name for entry in self._entries(folder) if entry.is_dir()]
        return []

    def files(self, folder: str) -> dict[str, File]:
        with _explained():
            facts = {entry.name: entry.stat() for entry in self._entries(folder) if entry.is_file()}
            return {  # a copy may keep its source's mtime, but not its ctime
                name: File(it.st_size, str(it.st_mtime_ns), it.st_ctime)
                for name, it in facts.items()
            }
        return {}

    def read(self, address: str, start: int, length: int) -> bytes:
        with _explained(), Path(address).open("rb") as file:
            file.seek(start)
            return file.read(length)
        return b""

    def is_sparse(self, address: str) -> bool:
        with suppress(OSError), Path(address).open("rb", buffering=0) as file:
            return file.seek(0, os.SEEK_HOLE) < os.fstat(file.fileno()).st_size
        return False

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        return list(os.scandir(f"{folder}/"))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with suppress(FileNotFoundError, NotADirectoryError):  # a trainer deletes and renames
            yield
    except OSError as error:
        raise BatchmillError(f"Cannot read {error.filename}: {error.strerror}.") from None


class _Bucket:
    def __init__(self, name: str) -> None:
        from batchmill.jobs.store.bucket import Bucket

        self._bucket = Bucket(name)
        self._root = f"s3://{name}/"

    def subfolders(self, folder: str, prefix: str) -> list[str]:
        listed = self._list(f"{folder}/{prefix}", "CommonPrefixes")
        return [item["Prefix"].split("/")[-2] for item in listed]

    def files(self, folder: str) -> dict[str, File]:
        listed = self._list(f"{folder}/", "Contents")
        return {
            it["Key"].rpartition("/")[2]: File(
                it["Size"], it["ETag"], it["LastModified"].timestamp()
            )
            for it in listed
        }

    def read(self, address: str, start: int, length: int) -> bytes:
        from batchmill.jobs.store.bucket import Declined

        def fetch() -> bytes:
            key, span = address.removeprefix(self._root), f"bytes={start}-{start + length - 1}"
            return bytes(self._bucket.once("get_object", Key=key, Range=span)["Body"].read())

        with suppress(Declined):
            return self._bucket.with_retries(fetch) if length else b""
        return b""

    def is_sparse(self, address: str) -> bool:
        return False

    def _list(self, start: str, kind: str) -> Iterator[dict[str, Any]]:
        query = {"Prefix": start.removeprefix(self._root), "Delimiter": "/"}
        while True:
            page = self._bucket.call("list_objects_v2", **query)
            yield from page.get(kind, [])
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]
