"""A model under an S3 prefix, cached on disk. Its revision is a digest of the objects' ETags."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from s3transfer.exceptions import S3DownloadFailedError

from batchmill.worker.errors import ModelNotFound, ModelUnavailable
from batchmill.worker.models.pooling import MODULES_FILE, SETTINGS_FILES, find_pooling_settings
from batchmill.worker.sources import cache, source

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

WEIGHT_ENDINGS = (".safetensors", ".bin", ".index.json")
# No loader reads these, but their ending has always made them part of a revision.
_TRAINER_FILES = {
    f"{stem}.bin"
    for stem in ("training_args", "optimizer", "scheduler", "sampler", "pytorch_model_fsdp")
}
NOT_FOUND_CODES = ("NoSuchBucket", "InvalidBucketName")
DENIED_CODES = ("AccessDenied", "403")
# sentence-transformers names a module's folder by its place and its class, as in `1_Pooling`.
_MODULE_FOLDER = re.compile(r"\d+_\w+/", re.ASCII)
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)", re.ASCII)


class Version(NamedTuple):
    size: int
    etag: str


class S3Source:
    def __init__(self, name: str) -> None:
        self._name = name
        self._bucket, _, prefix = name.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix.rstrip("/") else ""

    def pin(self) -> str:
        with self._as_model_errors(NOT_FOUND_CODES + DENIED_CODES):
            return source.digest(self._list())

    def fetch(self, revision: str, weights: bool, holds: ExitStack) -> Path:
        place = {"bucket": self._bucket, "prefix": self._prefix, "revision": revision}
        folder = cache.folder_of("s3", place)
        cache.hold(folder, holds)
        with self._as_model_errors(NOT_FOUND_CODES):  # after the pin, a denial is this worker's
            get = partial(self._get, folder, self._pinned_listing(folder, revision))
            for name in source.SMALL_FILES:
                get(name)
            find_pooling_settings(folder, get)
            source.weight_files(folder, get, weights)
        return folder

    @cached_property
    def _client(self) -> "S3Client":
        config = Config(
            connect_timeout=10,
            retries={"mode": "standard"},
            response_checksum_validation="when_required",
        )
        try:
            return boto3.Session().client("s3", config=config)
        except ValueError as error:  # a malformed endpoint
            raise ModelUnavailable(f"Cannot reach the model {self._name}: {error}") from error

    def _list(self, with_pooling: bool = True) -> dict[str, Version]:
        objects, folders = self._contents("")
        objects |= self._contents(source.TEMPLATE_FOLDER)[0]
        names = {
            name for name in objects if name in source.SMALL_FILES or name.endswith(WEIGHT_ENDINGS)
        }
        if not names:
            raise ModelNotFound(f"There is no model at {self._name}: it has no config.json.")
        if with_pooling and MODULES_FILE in objects:
            for folder in filter(_MODULE_FOLDER.fullmatch, folders):
                objects |= self._contents(folder)[0]
            names |= {n for n in objects if n in SETTINGS_FILES or _MODULE_FILE.fullmatch(n)}
        return {name: objects[name] for name in sorted(names)}

    def _contents(self, folder: str) -> tuple[dict[str, Version], list[str]]:
        """A folder's objects and its subfolders, named from the model's top."""
        objects, folders = {}, []
        for page in self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + folder, Delimiter="/"
        ):
            for item in page.get("Contents", []):
                name = item["Key"].removeprefix(self._prefix)
                objects[name] = Version(item["Size"], item["ETag"].strip('"'))
            folders += [each["Prefix"] for each in page.get("CommonPrefixes", [])]
        return objects, [name.removeprefix(self._prefix) for name in folders]

    def _pinned_listing(self, folder: Path, revision: str) -> dict[str, Version]:
        with suppress(FileNotFoundError, ValueError):
            kept = json.loads((folder / cache.S3_LISTING).read_bytes())
            return {name: Version(*version) for name, version in kept.items()}
        for listing in self._possible_listings():
            if source.digest(listing) == revision:
                text = json.dumps(listing)
                cache.make_room(folder, f"The list of the files of {self._name}", len(text))
                source.write_atomically(folder / cache.S3_LISTING, text)
                return listing
        raise source.changed_since_pinned(self._name)

    def _possible_listings(self) -> Iterator[dict[str, Version]]:
        """What a pin of this model may have seen. A trainer's own files may have come since."""
        listing = self._list()
        unread = _TRAINER_FILES & listing.keys()
        for count in range(len(unread) + 1):
            for late in combinations(unread, count):
                yield {name: version for name, version in listing.items() if name not in late}
        if MODULES_FILE in listing:
            yield self._list(with_pooling=False)  # as the first release pinned it

    def _get(self, folder: Path, listing: dict[str, Version], name: str) -> Path | None:
        if name not in listing:
            return None
        path, version = folder / name, listing[name]
        if not _has_size(path, version.size):
            path.parent.mkdir(exist_ok=True)
            with path.with_name(f".{path.name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _has_size(path, version.size):
                    self._download(self._prefix + name, path, version)
        return path

    def _download(self, key: str, path: Path, version: Version) -> None:
        """A file gets its name only once it is whole, on disk, and known to be the pinned one."""
        draft = path.with_name(f".{path.name}.part")
        for leftover in path.parent.iterdir():  # of a worker that was killed
            if leftover.name.startswith(draft.name):
                leftover.unlink()
        label = f"{path.name} of {self._name}"
        cache.make_room(path.parent, label, version.size)
        try:
            self._client.download_file(self._bucket, key, str(draft))
            now = self._client.head_object(Bucket=self._bucket, Key=key)
            if now["ETag"].strip('"') != version.etag:
                raise source.changed_since_pinned(self._name)
            if not _has_size(draft, version.size):
                raise ModelUnavailable(f"The download of {label} was cut short.")
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _as_model_errors(self, not_found_codes: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except ParamValidationError as error:
            raise ModelNotFound(f"{self._name} is not a valid S3 address.") from error
        except (ClientError, BotoCoreError, Boto3Error, S3DownloadFailedError) as error:
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            if code in not_found_codes:
                raise ModelNotFound(
                    f"There is no model at {self._name}, or this worker may not read it: {error}"
                ) from error
            if code in ("NoSuchKey", "404"):
                raise source.changed_since_pinned(self._name) from error
            raise ModelUnavailable(f"Cannot fetch the model {self._name}: {error}") from error


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size
