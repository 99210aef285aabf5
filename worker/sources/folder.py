"""A model in a local folder. Its revision is a digest of the contents of its files."""

import hashlib
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from batchmill.jobs.paths import cache_folder
from batchmill.worker.checkpoint.weight_files import files_in
from batchmill.worker.errors import ModelError, ModelNotFound
from batchmill.worker.models.adapter import is_adapter
from batchmill.worker.models.config import read_config
from batchmill.worker.models.pooling import find_pooling_settings
from batchmill.worker.sources import cache, source

REMEMBERED_BYTES = 1 << 24  # a smaller file is simply hashed each time
CLOCK_TICK_SECONDS = 2.0  # a file this new could change again without its times changing


class FolderSource:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def find(name: str) -> "FolderSource | None":
        path = os.path.expanduser(name)  # noqa: PTH111  (os.path never raises for an odd name)
        if os.path.isfile(path):  # noqa: PTH113
            raise ModelError(f"{name} is a file. Name the folder that holds config.json.")
        return FolderSource(Path(path).absolute()) if os.path.isdir(path) else None  # noqa: PTH112

    def pin(self) -> str:
        return self._digest(self._pooling_settings())

    def fetch(self, revision: str, weights: bool, holds: ExitStack) -> Path:
        cache.hold_if_cached(self._folder, holds)
        if self.pin() != revision and not self._was_pinned_without_pooling(revision):
            raise source.changed_since_pinned(str(self._folder))
        return self._folder

    def _pooling_settings(self) -> list[Path]:
        """They count only if they decide answers."""
        folder = self._folder
        found = find_pooling_settings(folder, files_in(folder))
        return found if found and not is_adapter(folder) and read_config(folder).pooling else []

    def _was_pinned_without_pooling(self, revision: str) -> bool:
        """The first release ran any causal model as a generator, and read none of those files."""
        folder = self._folder
        return (
            not is_adapter(folder)
            and read_config(folder).generates
            and self._digest([]) == revision
        )

    def _digest(self, pooling_settings: list[Path]) -> str:
        folder = self._folder
        small = [path for name in source.SMALL_FILES if (path := folder / name).is_file()]
        if not small:
            raise ModelNotFound(f"The folder {folder} holds no model: it has no config.json.")
        paths = [*small, *pooling_settings, *source.weight_files(folder, files_in(folder))]
        hashes = {
            str(path.relative_to(folder)): source.in_background(_hash, path) for path in paths
        }
        return source.digest({name: work.result() for name, work in hashes.items()})


def _hash(path: Path) -> str:
    """A large file's hash is remembered until the file system says that it was touched."""
    stat = path.stat()
    memo = cache_folder() / "hashes-1" / source.digest({"path": str(path.resolve())})
    state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    with suppress(OSError, ValueError):
        known_state, known_hash = memo.read_text().splitlines()
        if known_state == state:
            return known_hash
    is_stable = time.time() - stat.st_ctime >= CLOCK_TICK_SECONDS
    with path.open("rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()
    if is_stable and stat.st_size >= REMEMBERED_BYTES:
        with suppress(OSError):
            source.write_atomically(memo, f"{state}\n{result}")
    return result
