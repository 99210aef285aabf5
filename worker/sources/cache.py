"""Our cache of downloaded models, with a folder for each revision, and their eviction.

A process that uses a folder holds a shared lock on a file in it, and eviction needs that lock
exclusively. The kernel drops the locks of a process that dies.
"""

import errno
import fcntl
import math
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from batchmill.jobs import logs
from batchmill.jobs.paths import cache_folder
from batchmill.worker.errors import DiskFull, ModelUnavailable, UnusableMachine
from batchmill.worker.sources.source import digest

Kind = Literal["s3", "hub"]
JOINED = "joined-1"
S3_LISTING = ".listing-1.json"
_LOCK = ".in-use"  # its time is that of the folder's last use
_FOLDER = re.compile(r"[0-9a-f]{64}")
_EVICTED = ".evicted-"
_SPARE_BYTES = 1 << 30  # a smaller file need only leave its own size
_ATTEMPTS = 100
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM
_FOLDER_BYTES = 1 << 14
_making_room = threading.Lock()  # a model's small files are fetched by many threads at once


class _Entry(NamedTuple):
    used_at: float
    folder: Path
    size: int
    device: int


def bound() -> int | None:
    """BATCHMILL_CACHE_GB, in bytes."""
    if not (text := os.environ.get("BATCHMILL_CACHE_GB")):
        return None
    with suppress(ValueError):
        if 0 <= (size := float(text) * 1e9) < math.inf:
            return round(size)
    raise UnusableMachine(f"BATCHMILL_CACHE_GB must be a number such as 200, not {text!r}.")


def folder_of(kind: Kind, facts: Mapping[str, object]) -> Path:
    return cache_folder() / kind / digest(facts)


def hold(folder: Path, holds: ExitStack) -> None:
    """Create the folder if need be, and keep it from eviction until `holds` is closed."""
    for _ in range(_ATTEMPTS):
        try:
            _make_folder(folder)
            lock = os.open(folder / _LOCK, os.O_RDONLY | os.O_CREAT, 0o666)
        except (FileNotFoundError, FileExistsError):
            continue  # evicted in between
        except OSError as error:
            if error.errno in _READ_ONLY:  # a cache that is baked into an image still serves
                return
            raise
        with ExitStack() as attempt:
            attempt.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if _is_current(lock, folder):
                _note_use(lock)
                attempt.callback(_note_use, lock)
                holds.push(attempt.pop_all())
                return
    raise ModelUnavailable(f"Cannot make {folder}, a folder of the model cache.")


def hold_if_cached(path: Path, holds: ExitStack) -> None:
    """A user may name one of our folders as a model folder."""
    kinds = [(cache_folder() / kind).resolve() for kind in get_args(Kind)]
    for folder in (resolved := path.resolve(), *resolved.parents):
        if folder.parent in kinds and _mark_of(folder):
            hold(folder, holds)


def make_room(folder: Path, name: str, size: int) -> None:
    """Evict for a download, which must leave room for compiled kernels, logs and the like."""
    _make_folder(folder)
    with _making_room:
        _evict_to_bound(size)
    disk, spare = shutil.disk_usage(folder), min(size, _SPARE_BYTES)
    if percent := _min_free_percent():
        spare = max(spare, disk.total * percent // 100)
    if disk.free < size + spare:
        with _making_room:
            _evict_for_disk(folder, size + spare)
        disk = shutil.disk_usage(folder)
    if disk.free < size + spare:
        raise DiskFull(
            f"{name} needs {size >> 20} MB and must leave {spare >> 20} MB, but {folder} has only "
            f"{disk.free >> 20} MB free."
        )


def trim() -> None:
    """Evict down to the bound. Models in use stay, even if they exceed it."""
    if (excess := _evict_to_bound(0)) > 0:
        message = f"The models in use exceed BATCHMILL_CACHE_GB by {excess / 1e9:.3g} GB."
        logs.warning("cache_over_bound", message)


def _make_folder(folder: Path) -> None:
    """A disk that other programs have filled has no room even for that."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno != errno.ENOSPC or not cache_folder().exists():
            raise
        _evict_for_disk(cache_folder(), _FOLDER_BYTES)
        folder.mkdir(parents=True, exist_ok=True)


def _min_free_percent() -> int:
    text = os.environ.get("BATCHMILL_MIN_FREE_PERCENT") or "0"
    if not text.isdecimal() or int(text) > 99:
        raise UnusableMachine(
            f"BATCHMILL_MIN_FREE_PERCENT must be a whole number from 0 to 99, not {text!r}."
        )
    return int(text)


def _evict_to_bound(incoming: int) -> int:
    """Returns by how many bytes the cache is still over its bound."""
    if (limit := bound()) is None:
        return 0
    entries = _entries()
    excess = sum(entry.size for entry in entries) + incoming - limit
    for entry in entries:
        with ExitStack() as locks:
            if excess > 0 and _seize(entry.folder, locks):
                _evict(entry)
        if not entry.folder.exists():  # whichever process or thread has evicted it
            excess -= entry.size
    return excess


def _evict_for_disk(folder: Path, wanted: int) -> None:
    """Nothing is evicted unless that frees enough."""
    device, entries = folder.stat().st_dev, _entries()
    lacking, victims = wanted - shutil.disk_usage(folder).free, []
    with ExitStack() as locks:
        for entry in entries:
            if lacking > 0 and entry.device == device and _seize(entry.folder, locks):
                victims.append(entry)
                lacking -= entry.size
        for entry in victims if lacking <= 0 else ():
            _evict(entry)


def _entries() -> list[_Entry]:
    """Our folders, least recently used first. It also clears what a killed eviction has left."""
    for leftover in cache_folder().glob(f"*/{_EVICTED}{'[0-9a-f]' * 12}"):
        shutil.rmtree(leftover, ignore_errors=True)
    return sorted(
        _Entry(mark.st_mtime, folder, sum(_sizes(folder)), mark.st_dev)
        for kind in get_args(Kind)
        for folder in (cache_folder() / kind).glob("*")
        if (mark := _mark_of(folder))
    )


def _mark_of(folder: Path) -> os.stat_result | None:
    """The status of the file that shows a folder to be ours. The first release made no lock."""
    if _FOLDER.fullmatch(folder.name) and not folder.is_symlink():
        for name in (_LOCK, S3_LISTING):
            with suppress(OSError):
                return (folder / name).stat()
    return None


def _sizes(folder: Path) -> Iterator[int]:
    for path in _files(folder):
        with suppress(OSError):  # such as a draft that has got its name meanwhile
            yield path.lstat().st_size


def _files(folder: Path) -> Iterator[Path]:
    """Links are listed, and never followed."""
    for parent, folders, files in os.walk(folder):
        paths = (Path(parent, name) for name in folders)
        yield from (path for path in paths if path.is_symlink())
        yield from (Path(parent, name) for name in files)


def _seize(folder: Path, locks: ExitStack) -> bool:
    """Whether nobody uses the folder. If so, nobody can begin to until `locks` is closed."""
    with suppress(OSError), ExitStack() as attempt:
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        attempt.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_current(lock, folder):
            locks.push(attempt.pop_all())
            return True
    return False


def _is_current(lock: int, folder: Path) -> bool:
    """A lock that was granted after an eviction is on a file that has gone."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(lock), (folder / _LOCK).stat())
    return False


def _note_use(lock: int) -> None:
    with suppress(OSError):
        os.utime(lock)


def _evict(entry: _Entry) -> None:
    """Folders of links go first, while the lock still shows that nobody uses them."""
    try:
        for joined in (cache_folder() / JOINED).glob("[!.]*"):
            if _links_into(joined, entry.folder.absolute()):
                _discard(joined)
        _discard(entry.folder)
    except OSError as error:
        logs.warning("eviction_failed", f"Cannot evict {entry.folder}: {error.strerror}.")
        return
    message = "A model was evicted from the cache."
    logs.info("model_evicted", message, folder=str(entry.folder), bytes=entry.size)


def _links_into(joined: Path, folder: Path) -> bool:
    with suppress(FileNotFoundError):
        links = (path for path in _files(joined) if path.is_symlink())
        return any(link.readlink().is_relative_to(folder) for link in links)
    return False


def _discard(folder: Path) -> None:
    """It loses its name first, so that nobody finds half of it."""
    with suppress(FileNotFoundError):
        hidden = folder.rename(folder.with_name(f"{_EVICTED}{os.urandom(6).hex()}"))
        shutil.rmtree(hidden, ignore_errors=True)
